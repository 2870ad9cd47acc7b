"""Carry Adam's moments from one stage to the next by the tensors' names, since each stage trains other tensors."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from hf_emonavi.optim.state import MOMENTS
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
            whole = {key: state[key].full_tensor() if isinstance(param, DTensor) else state[key] for key in MOMENTS}
            if trainer.is_world_process_zero():
                saved[name] = {"step": state["step"], **{key: moment.cpu() for key, moment in whole.items()}}
    if trainer.is_world_process_zero():
        torch.save({"format_version": FORMAT_VERSION, "tensors": saved}, folder / FILE)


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
        state = saved["tensors"].get(name)
        if state and param.requires_grad and state[MOMENTS[0]].shape == param.shape:
            moments = {key: state[key].to(param.device, copy=True) for key in MOMENTS}
            if isinstance(param, DTensor):
                moments = {key: distribute_tensor(moments[key], param.device_mesh, param.placements) for key in MOMENTS}
            optimizer.state[param] = {"step": state["step"], **moments}
            kept += 1
    logger.info("%d tensors keep their moments from %s.", kept, folder.name)
