"""LoRA adapters as plain tensors: read them, add them exactly, cut their rank, and write them for stock PEFT."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, load_peft_weights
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
}
_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # PiSSA and its kin change the base's weights.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")


@dataclass(frozen=True)
class Factors:
    """One layer's update is `b @ a`, with the scale already in `b`."""

    a: Tensor
    b: Tensor
    embedding: bool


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


def read(folder: Path) -> Adapter:
    """Refuses, by the setting's name, an adapter whose update is not a plain product."""
    config = read_config(folder)
    defaults = dataclasses.asdict(LoraConfig())
    odd = [key for key, value in config.items() if key not in _UNDERSTOOD and value and value != defaults.get(key)]
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if odd:
        raise UserError(f"{folder} has {odd[0]}={config[odd[0]]!r}, so its update cannot be added to another exactly.")
    try:
        tensors = load_peft_weights(str(folder.resolve()), device="cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights of {folder}: {error}") from None

    layers, whole = {}, {}
    for key, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(key)):
            whole[key] = tensor
        elif match["side"] == "A":
            name, embedding = match["module"].removeprefix(PREFIX), bool(match["embedding"])
            b = tensors[_key(name, "B", embedding)]
            if tensor.ndim != 2:
                raise UserError(f"{folder} adapts the convolution {name}; only linear layers and embeddings are added.")
            alphas = config.get("alpha_pattern") or {}
            alpha = alphas.get(get_pattern_key(list(alphas), name), config["lora_alpha"])
            scale = alpha / (math.sqrt(len(tensor)) if config.get("use_rslora") else len(tensor))
            layers[name] = Factors(tensor.float(), b.float() * scale, embedding)
    if not layers:
        raise UserError(f"{folder} holds no LoRA weights.")
    return Adapter(config, layers, whole)


def add(adapters: Sequence[Adapter], weights: Sequence[float]) -> dict[str, Factors]:
    """The weighted sum of the updates, exactly: the factors are laid side by side, so their ranks add up."""
    layers = {}
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.layers):
        terms = [
            (one.layers[name], weight) for one, weight in zip(adapters, weights, strict=True) if name in one.layers
        ]
        if len({(len(term.b), term.a.shape[1]) for term, _ in terms}) > 1:
            raise UserError(f"The adapters are for unlike base models: their {name} has different shapes.")
        a, b = torch.cat([term.a for term, _ in terms]), torch.cat([term.b * weight for term, weight in terms], dim=1)
        layers[name] = Factors(a, b, terms[0][0].embedding)
    return layers


def cut(layers: dict[str, Factors], rank: int) -> tuple[dict[str, Factors], float]:
    """The nearest updates of this rank, and their error relative to the whole update, in the Frobenius norm."""
    kept, lost, total = {}, 0.0, 0.0
    for name, layer in layers.items():
        (left, of_b), (right, of_a) = torch.linalg.qr(layer.b.double()), torch.linalg.qr(layer.a.double().T)
        u, values, vh = torch.linalg.svd(of_b @ of_a.T, full_matrices=False)
        lost, total = lost + float(values[rank:].square().sum()), total + float(values.square().sum())
        a, b = vh[:rank] @ right.T, left @ u[:, :rank] * values[:rank]
        kept[name] = Factors(a.float(), b.float(), layer.embedding)
    return kept, math.sqrt(lost / total) if total else 0.0


def write(adapter: Adapter, folder: Path) -> int:
    """Write with one rank for all layers, padding with zeros, and return that rank."""
    rank = max(len(layer.a) for layer in adapter.layers.values())
    tensors = dict(adapter.whole)
    for name, layer in adapter.layers.items():
        spare = rank - len(layer.a)
        tensors[_key(name, "A", layer.embedding)] = functional.pad(layer.a, (0, 0, 0, spare))
        tensors[_key(name, "B", layer.embedding)] = functional.pad(layer.b / SCALE, (0, spare))
    kept = ("task_type", "auto_mapping", "base_model_name_or_path", "revision", "fan_in_fan_out", "modules_to_save")
    config = {key: adapter.config[key] for key in kept if key in adapter.config}
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": int(SCALE * rank), "target_modules": list(adapter.layers)}
    folder.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config | {"inference_mode": True}, indent=2) + "\n", encoding="utf-8")
    return rank


def freeze_into(model: Any, adapter: Adapter) -> None:
    """Add a frozen adapter's update to each layer's output. Adding it to 16-bit or 4-bit weights would round it."""
    for name, layer in adapter.layers.items():
        if layer.embedding:
            raise UserError(f"A new adapter cannot lie over one that adapts the embedding {name}.")
        module = model.get_submodule(name)
        module.register_buffer("frozen_a", layer.a.to(module.weight.device), persistent=False)
        module.register_buffer("frozen_b", layer.b.to(module.weight.device), persistent=False)
        module.register_forward_hook(_add_frozen)


def _add_frozen(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    hidden = functional.linear(inputs[0].to(module.frozen_a.dtype), module.frozen_a)
    return output + functional.linear(hidden, module.frozen_b).to(output.dtype)


def _key(module: str, side: str, embedding: bool) -> str:
    return f"{PREFIX}{module}." + (f"lora_embedding_{side}" if embedding else f"lora_{side}.weight")
