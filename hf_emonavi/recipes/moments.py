"""Carry the moments from one stage to the next by the tensors' names, since each stage trains other tensors."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback, TrainerState

from hf_emonavi.engines.zero_shards import ZeroEngine
from hf_emonavi.optim import EmoNavi
from hf_emonavi.optim.state import State, moments
from hf_emonavi.runs.storage import FORMAT_VERSION, refuse_newer
from hf_emonavi.trainer import find_optimizer

logger = logging.getLogger(__name__)

FILE = "moments.pt"


def exist(folder: Path | None) -> bool:
    return folder is not None and (folder / FILE).is_file()


def save(trainer: Any, folder: Path) -> None:
    """All processes call this."""
    optimizer = find_optimizer(trainer)
    if optimizer is None:
        return
    names = {param: name for name, param in trainer.model.named_parameters()}
    saved: dict[str, State] = {}
    for param, key, value in (
        optimizer.engine.moments() if isinstance(optimizer.engine, ZeroEngine) else _whole(optimizer)
    ):
        if trainer.is_world_process_zero():
            entry = saved.setdefault(names[param], {"shape": _shape(param)})
            entry[key] = value.cpu() if torch.is_tensor(value) else value
    if trainer.is_world_process_zero():
        torch.save({"format_version": FORMAT_VERSION, "member": optimizer.member, "tensors": saved}, folder / FILE)


def _whole(optimizer: EmoNavi) -> Iterator[tuple[torch.Tensor, str, Any]]:
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        for key, value in moments(optimizer.state.get(param, {})).items():
            yield param, key, value.full_tensor() if isinstance(value, DTensor) else value


def _shape(param: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(param, "ds_shape", param.shape))


def _carried(trainer: Any, member: str, folder: Path) -> dict[torch.Tensor, State]:
    """The saved moments of each tensor that this stage trains too."""
    saved = torch.load(folder / FILE, weights_only=True, mmap=True)
    refuse_newer(folder / FILE, saved["format_version"])
    tensors = saved["tensors"] if saved["member"] == member else {}
    return {
        param: tensors[name]
        for name, param in trainer.model.named_parameters()
        if name in tensors and param.requires_grad and tensors[name].pop("shape") == _shape(param)
    }


def group_by_age(trainer: Any, folder: Path | None) -> None:
    """Split a new optimizer's groups by the steps behind their moments, since ZeRO makes one tensor of each group."""
    optimizer = find_optimizer(trainer)
    if optimizer is None or folder is None:
        return
    ages = {param: state["step"] for param, state in _carried(trainer, optimizer.member, folder).items()}
    optimizer.param_groups[:] = [
        {**group, "params": [param for param in group["params"] if ages.get(param, -1) == age]}
        for group in optimizer.param_groups
        for age in sorted({ages.get(param, -1) for param in group["params"]})
    ]


class Restoring(TrainerCallback):
    """Seeds a new optimizer before its first step, when it knows its engine."""

    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            _restore(self._trainer, self._folder)


def _restore(trainer: Any, folder: Path) -> None:
    optimizer = find_optimizer(trainer)
    if optimizer is None or not exist(folder):
        logger.warning("Adam's moments start afresh: only EmoNAVI carries them over.")
        return
    carried = _carried(trainer, optimizer.member, folder)
    if isinstance(optimizer.engine, ZeroEngine):
        optimizer.engine.seed(carried)
    else:
        for param, entry in carried.items():
            optimizer.state[param] = {key: _placed(value, param) for key, value in entry.items()}
    logger.info("%d tensors keep their moments from %s.", len(carried), folder.name)


def _placed(value: Any, param: torch.Tensor) -> Any:
    if not torch.is_tensor(value):
        return value
    value = value.to(param.device, copy=True)
    return distribute_tensor(value, param.device_mesh, param.placements) if isinstance(param, DTensor) else value
