"""Carry the moments from one stage to the next by the tensors' names, since each stage trains other tensors."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from hf_emonavi.optim.state import moments
from hf_emonavi.recipes.storage import FORMAT_VERSION, refuse_newer
from hf_emonavi.trainer import find_optimizer

logger = logging.getLogger(__name__)

FILE = "moments.pt"


def save(trainer: Any, folder: Path) -> None:
    """All processes call this. ZeRO keeps its moments by slice, not by tensor, so there are none to save."""
    optimizer = find_optimizer(trainer)
    if optimizer is None or trainer.is_deepspeed_enabled:
        return
    saved = {}
    for name, param in trainer.model.named_parameters():
        if state := optimizer.state.get(param):
            kept = {key: v.full_tensor() if isinstance(v, DTensor) else v for key, v in moments(state).items()}
            if trainer.is_world_process_zero():
                tensors = {key: value.cpu() for key, value in kept.items() if torch.is_tensor(value)}
                saved[name] = {**kept, **tensors, "shape": tuple(param.shape)}
    if trainer.is_world_process_zero():
        torch.save({"format_version": FORMAT_VERSION, "member": optimizer.member, "tensors": saved}, folder / FILE)


def restore(trainer: Any, folder: Path) -> None:
    """Seed a new optimizer with the moments of each tensor that it trains too."""
    optimizer = find_optimizer(trainer)
    if optimizer is None or trainer.is_deepspeed_enabled or not (folder / FILE).is_file():
        logger.warning("Adam's moments start afresh: only EmoNAVI carries them over, and not under DeepSpeed.")
        return
    saved = torch.load(folder / FILE, weights_only=True, mmap=True)
    refuse_newer(folder / FILE, saved["format_version"])
    kept = 0
    for name, param in trainer.model.named_parameters():
        entry = saved["tensors"].get(name) if saved["member"] == optimizer.member else None
        if entry and param.requires_grad and entry.pop("shape") == param.shape:
            optimizer.state[param] = {key: _placed(value, param) for key, value in entry.items()}
            kept += 1
    logger.info("%d tensors keep their moments from %s.", kept, folder.name)


def _placed(value: Any, param: torch.Tensor) -> Any:
    if not torch.is_tensor(value):
        return value
    value = value.to(param.device, copy=True)
    return distribute_tensor(value, param.device_mesh, param.placements) if isinstance(param, DTensor) else value
