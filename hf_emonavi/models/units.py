"""A regression trains on standardised labels. This moves its head between those and the data's own units."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from hf_emonavi.models.adapters import PREFIX
from hf_emonavi.runs.records import RECORD, UNITS, record_of
from hf_emonavi.trainer.head import output_layer


@dataclass(frozen=True)
class Units:
    """A label is `offset + scale * output`."""

    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, name: str | Path, revision: str | None = None) -> "Units":
        """Those of the weights in a result, a checkpoint or a Hub model."""
        if file := cached_file(name, UNITS, revision=revision, _raise_exceptions_for_missing_entries=False):
            return cls(**json.loads(Path(file).read_bytes()))
        return cls() if Path(name, RECORD).exists() else cls(**record_of(Path(name)).units)

    def write(self, folder: Path) -> None:
        (folder / UNITS).unlink(missing_ok=True)
        if self != Units():
            (folder / UNITS).write_text(json.dumps(dataclasses.asdict(self)) + "\n", encoding="utf-8")


def head_tensors(model: Any) -> dict[str, str]:
    """The names of the output layer's "weight", and of its "bias" or else that of the "norm" which feeds it."""
    layer, names = output_layer(model), {module: name for name, module in model.named_modules()}
    if layer is None:
        return {}
    found = {"weight": f"{names[layer]}.weight"}
    if layer.bias is not None:
        return found | {"bias": f"{names[layer]}.bias"}
    norms = [part for part in model.base_model.children() if isinstance(part, nn.LayerNorm) and part.bias is not None]
    return found | ({"norm": f"{names[norms[-1]]}.bias"} if norms else {})


def takes_offset(model: Any) -> bool:
    """Decoders with RMSNorm, such as Llama, have no bias that could add a constant to their output."""
    return len(head_tensors(model)) > 1


def convert(head: Mapping[str, Tensor], old: Units, new: Units) -> dict[str, Tensor]:
    """The tensors that give the same labels in `new` units as `head` does in `old` ones."""
    ratio, shift = old.scale / new.scale, (old.offset - new.offset) / new.scale
    found = {"weight": (weight := head["weight"].double() * ratio)}
    if "bias" in head:
        found["bias"] = head["bias"].double() * ratio + shift
    elif "norm" in head:
        found["norm"] = head["norm"].double() + shift * weight[0] / weight.square().sum()
    return {role: tensor.float() for role, tensor in found.items()}


def write_into_head(folder: Path, skeleton: Any, units: Units) -> None:
    """Rewrite a saved model or adapter so that its output is the label."""
    if units == Units():
        return
    places: dict[str, tuple[Path, str]] = {}
    head: dict[str, Tensor] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for role, name in head_tensors(skeleton).items():
                for key in {name, PREFIX + name}.intersection(file.keys()):
                    places[role], head[role] = (path, key), file.get_tensor(key).clone()
    left = Units() if len(head) > 1 else Units(units.offset) if head else units
    converted = convert(head, units, left) if head else {}
    for path in {path for path, _ in places.values()}:
        changed = {key: converted[role] for role, (own, key) in places.items() if own == path}
        save_file(load_file(path) | changed, partial := path.with_suffix(".partial"), {"format": "pt"})
        partial.replace(path)
    left.write(folder)
