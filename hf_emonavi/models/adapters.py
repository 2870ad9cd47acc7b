"""LoRA adapters as plain tensors: read them, add them exactly, cut their rank, and write them for stock PEFT."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights
from peft.tuners.lora import ParamWrapper
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from hf_emonavi.errors import UserError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
SCALE = 2.0  # Of the adapters written here. It is the recipes' default, so that they train on as a fresh one does.
# The settings under which an adapter's update is still a scale times B·A. Any other must be at its default.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("base_model_name_or_path", "revision", "init_lora_weights", "eva_config"),
    *("target_parameters", "trainable_token_indices"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # PiSSA and its kin change the base's weights.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")


@dataclass(frozen=True)
class Factors:
    """One layer's update is `b @ a`, with the scale already in `b`. Experts have a leading dimension."""

    a: Tensor
    b: Tensor
    embedding: bool
    parameter: str | None = None  # The name of a bare parameter that is adapted, in place of a layer.


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    layers: dict[str, Factors]
    whole: dict[str, Tensor]  # Tensors that replace the base's, such as a classifier's head.


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / CONFIG).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is not the folder of an adapter: {error}") from None
    if config.get("peft_type") != "LORA":
        raise UserError(f"{folder} is a {config.get('peft_type')} adapter, and only LoRA is supported.")
    return config


def tensors(folder: Path) -> dict[str, Tensor]:
    try:
        return dict(load_peft_weights(str(folder.resolve()), device="cpu"))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights of {folder}: {error}") from None


def read(folder: Path, skeleton: Callable[[], Any] | None = None) -> Adapter:
    """`skeleton` gives the base without weights. It is called only for an adapter on experts."""
    config, wrapped = read_config(folder), None
    if config.get("target_parameters"):
        assert skeleton is not None
        wrapped = get_peft_model(skeleton(), LoraConfig.from_pretrained(str(folder)), low_cpu_mem_usage=True)
    return _parse(str(folder), config, tensors(folder), wrapped)


def of_model(model: Any, name: str) -> Adapter:
    """The adapter that this model would save."""
    saved = get_peft_model_state_dict(model, save_embedding_layers=False)
    return _parse(name, model.peft_config["default"].to_dict(), saved, model)


def _parse(source: str, config: dict[str, Any], saved: dict[str, Tensor], model: Any) -> Adapter:
    """Refuses, by the setting's name, an adapter whose update is not a plain product."""
    defaults = dataclasses.asdict(LoraConfig())
    odd = [key for key, value in config.items() if key not in _UNDERSTOOD and value and value != defaults.get(key)]
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if odd:
        raise UserError(f"{source} has {odd[0]}={config[odd[0]]!r}, so its update cannot be added to another exactly.")
    modules = dict(model.get_base_model().named_modules()) if model else {}
    layers, whole = {}, {}
    for key, a in saved.items():
        if not (match := _FACTOR.fullmatch(key)):
            whole[key] = a
        elif match["side"] == "A":
            name, embedding = match["module"].removeprefix(PREFIX), bool(match["embedding"])
            b = saved[_key(name, "B", embedding)].float()
            if a.ndim != 2:
                raise UserError(f"{source} adapts the convolution {name}; only linear layers and embeddings are added.")
            if isinstance(wrapper := modules.get(name), ParamWrapper):
                if (experts := wrapper.num_experts) > 1:
                    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
                parameter = f"{name.replace('.base_layer', '')}.{wrapper.parameter_name}"
                layers[name] = Factors(a.float(), b * wrapper.scaling["default"], False, parameter)
            elif model and name not in modules:
                raise UserError(f"{source} adapts {name}, which its base does not have. Load and save it with PEFT.")
            else:
                alphas = config.get("alpha_pattern") or {}
                alpha = alphas.get(get_pattern_key(list(alphas), name), config["lora_alpha"])
                scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
                layers[name] = Factors(a.float(), b * scale, embedding)
    if not layers:
        raise UserError(f"{source} holds no LoRA weights.")
    return Adapter(config, layers, whole)


def replacements(adapter: Adapter) -> dict[str, Tensor]:
    """Without the copy of the base's own weight that PEFT saves beside an adapted embedding."""
    return {key: tensor for key, tensor in adapter.whole.items() if ".base_layer." not in key}


def add(adapters: Sequence[Adapter], weights: Sequence[float]) -> dict[str, Factors]:
    """The weighted sum of the updates, exactly: the factors are laid side by side, so their ranks add up."""
    layers = {}
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.layers):
        terms = [
            (one.layers[name], weight) for one, weight in zip(adapters, weights, strict=True) if name in one.layers
        ]
        if len({(term.b.shape[:-1], term.a.shape[-1], term.parameter) for term, _ in terms}) > 1:
            raise UserError(f"The adapters are for unlike base models: their {name} has different shapes.")
        a, b = torch.cat([term.a for term, _ in terms], -2), torch.cat([term.b * weight for term, weight in terms], -1)
        layers[name] = dataclasses.replace(terms[0][0], a=a, b=b)
    return layers


def cut(layers: dict[str, Factors], rank: int) -> tuple[dict[str, Factors], float]:
    """The nearest updates of this rank, and their error relative to the whole update, in the Frobenius norm."""
    kept, lost, total = {}, 0.0, 0.0
    for name, layer in layers.items():
        (left, of_b), (right, of_a) = torch.linalg.qr(layer.b.double()), torch.linalg.qr(layer.a.double().mT)
        u, values, vh = torch.linalg.svd(of_b @ of_a.mT, full_matrices=False)
        lost, total = lost + float(values[..., rank:].square().sum()), total + float(values.square().sum())
        a, b = vh[..., :rank, :] @ right.mT, left @ u[..., :rank] * values[..., None, :rank]
        kept[name] = dataclasses.replace(layer, a=a.float(), b=b.float())
    return kept, math.sqrt(lost / total) if total else 0.0


def write(adapter: Adapter, folder: Path) -> int:
    """Write with one rank for all layers, padding with zeros, and return that rank."""
    rank = max(layer.a.shape[-2] for layer in adapter.layers.values())
    tensors = dict(adapter.whole)
    for name, layer in adapter.layers.items():
        spare = rank - layer.a.shape[-2]
        a, b = functional.pad(layer.a, (0, 0, 0, spare)), functional.pad(layer.b / SCALE, (0, spare))
        if a.ndim == 3:
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors |= {_key(name, "A", layer.embedding): a, _key(name, "B", layer.embedding): b}
    kept = ("task_type", "auto_mapping", "base_model_name_or_path", "revision", "fan_in_fan_out", "modules_to_save")
    config = {key: adapter.config[key] for key in (*kept, "trainable_token_indices") if key in adapter.config}
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": int(SCALE * rank)}
    config["target_modules"] = [name for name, layer in adapter.layers.items() if not layer.parameter]
    config["target_parameters"] = [layer.parameter for layer in adapter.layers.values() if layer.parameter] or None
    folder.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config | {"inference_mode": True}, indent=2) + "\n", encoding="utf-8")
    return rank


def _key(module: str, side: str, embedding: bool) -> str:
    return f"{PREFIX}{module}." + (f"lora_embedding_{side}" if embedding else f"lora_{side}.weight")
