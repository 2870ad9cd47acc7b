"""Keep an earlier adapter's update in a model, under a new adapter. In 16-bit or 4-bit weights it would be rounded."""

import functools
from collections.abc import Callable
from typing import Any

from peft.utils.integrations import gather_params_ctx
from torch import Tensor, nn
from torch.nn import functional

from hf_emonavi.errors import UserError
from hf_emonavi.models.adapters import Adapter


def check(under: Adapter, over: Adapter | None = None) -> None:
    """Refuse two adapters whose sum would not be the model that was trained."""
    for name, layer in under.layers.items():
        if layer.embedding:
            raise UserError(f"A new adapter cannot lie over one that adapts the embedding {name}.")
        for module in (over and over.config.get("modules_to_save")) or []:
            if f".{module}." in f".{name}.":
                raise UserError(f"--modules_to_save {module} cannot lie over an adapter on {name}.")


def places(model: Any, adapter: Adapter) -> dict[str, nn.Module]:
    """The module of each of the adapter's layers. Take them before a new adapter wraps them."""
    check(adapter)
    try:
        return {name: model.get_submodule(name.replace(".base_layer", "")) for name in adapter.layers}
    except AttributeError as error:
        raise UserError(f"The earlier adapter does not fit the model: {error}") from None


def add_updates(modules: dict[str, Any], adapter: Adapter) -> None:
    for name, layer in adapter.layers.items():
        module = modules[name]
        if layer.parameter:
            # Experts have no output of their own to add to. PEFT too adds their update to the weights, in each pass.
            weight, update = getattr(module, layer.parameter.rpartition(".")[2]), layer.b @ layer.a
            with gather_params_ctx(weight):
                weight.data += (update.mT if getattr(module, "is_transposed", False) else update).to(weight.device)
        else:
            module.register_buffer("frozen_a", layer.a.to(module.weight.device), persistent=False)
            module.register_buffer("frozen_b", layer.b.to(module.weight.device), persistent=False)
            # Not a hook, which a loss that calls the output layer's `forward` would miss.
            module.forward = functools.partial(_with_update, module, module.forward)


def _with_update(module: Any, forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    output, hidden = (
        forward(inputs, *args, **kwargs),
        functional.linear(inputs.to(module.frozen_a.dtype), module.frozen_a),
    )
    return output + functional.linear(hidden, module.frozen_b).to(output.dtype)
