"""The weighted sum of whole models, a tensor at a time."""

import contextlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hf_emonavi.errors import UserError

SHARD_BYTES = 1 << 30  # The most of the result that is in memory at once, beside one tensor of each model.
# What may differ between two fine-tunes of one model.
_INCIDENTAL = (
    "transformers_version",
    "dtype",
    "torch_dtype",
    "use_cache",
    "_name_or_path",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)


def add(folders: Sequence[Path], weights: Sequence[float], destination: Path) -> None:
    _require_same_config(folders)
    with contextlib.ExitStack() as stack:
        models = [_open(folder, stack) for folder in folders]
        for folder, model in zip(folders, models, strict=True):
            if odd := sorted(_shapes(model).items() ^ _shapes(models[0]).items()):
                raise UserError(f"{folders[0]} and {folder} are unlike models: they differ in the tensor {odd[0][0]}.")
        shards: list[list[str]] = []
        held: dict[str, torch.Tensor] = {}
        size = total = 0
        for number, name in enumerate(models[0], 1):
            held[name] = _add_tensor(name, models, weights)
            size += held[name].nbytes
            if size >= SHARD_BYTES or number == len(models[0]):
                save_file(held, destination / str(len(shards)), {"format": "pt"})
                shards.append(list(held))
                held, size, total = {}, 0, total + size

    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, name in enumerate(names):
        (destination / str(number)).rename(destination / (name if len(shards) > 1 else "model.safetensors"))
    if len(shards) > 1:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (destination / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    for name in ("config.json", "generation_config.json"):
        if (folders[0] / name).is_file():
            shutil.copyfile(folders[0] / name, destination / name)


def _require_same_config(folders: Sequence[Path]) -> None:
    try:
        first, *others = (json.loads((folder / "config.json").read_bytes()) for folder in folders)
    except ValueError as error:
        raise UserError(f"A config.json is not valid JSON: {error}") from None
    for folder, config in zip(folders[1:], others, strict=True):
        for key in sorted(first.keys() & config.keys() - set(_INCIDENTAL)):
            if first[key] != config[key]:
                raise UserError(f"{folders[0]} and {folder} are unlike models: their config.json differ in {key}.")


def _open(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    single = folder / "model.safetensors"
    paths = [single] if single.is_file() else sorted(folder.glob("model-*.safetensors"))
    if not paths:
        raise UserError(f"{folder} has no model.safetensors, nor shards of one.")
    try:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
    except SafetensorError as error:
        raise UserError(f"Cannot read the weights of {folder}: {error}") from None
    return {name: file for file in files for name in file.offset_keys()}


def _shapes(model: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(file.get_slice(name).get_shape()) for name, file in model.items()}


def _add_tensor(name: str, models: Sequence[dict[str, Any]], weights: Sequence[float]) -> torch.Tensor:
    first: torch.Tensor = models[0][name].get_tensor(name)
    if not first.is_floating_point():
        if not all(torch.equal(first, model[name].get_tensor(name)) for model in models[1:]):
            raise UserError(f"The models differ in {name}, which holds whole numbers and cannot be averaged.")
        return first
    total = torch.zeros_like(first, dtype=torch.promote_types(first.dtype, torch.float32))
    for model, weight in zip(models, weights, strict=True):
        total.add_(model[name].get_tensor(name), alpha=weight)
    return total.to(first.dtype)
