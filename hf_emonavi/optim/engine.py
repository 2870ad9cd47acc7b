"""What the optimizer needs to know about where its weights live."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


class Engine:
    """Plain PyTorch: one process, DDP, or FSDP2 if it is given the model."""

    # True where loading a checkpoint writes the weights only after it has loaded the optimizer.
    loads_weights_last = False
    # Set by an engine that calls step() several times for one update, and so takes that method over.
    step: Callable[[], None] | None = None
    # Set by an engine that puts slices in place of the parameters, and shows the optimizer only some at a time.
    all_groups: Sequence[dict[str, Any]] = ()
    pieces: Sequence[Tensor] = ()

    def __init__(self, model: nn.Module | None = None) -> None:
        self.model = model

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Changes to the optimizer's parameters made within this block reach the model."""
        # FSDP2 keeps gathered copies after a forward pass, and would go on using them.
        for module in self.model.modules() if self.model is not None else ():
            if isinstance(module, FSDPModule):
                module.reshard()
        yield


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def shares_sums(synchronize: bool) -> bool:
    return synchronize and world_size() > 1


def shard_count(param: Tensor) -> int:
    """Into how many distinct parts the processes have cut `param`."""
    if not isinstance(param, DTensor):
        return 1
    return math.prod(
        param.device_mesh.size(axis) for axis, how in enumerate(param.placements) if not how.is_replicate()
    )


def collective_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator()
    return "cpu" if "gloo" in dist.get_backend() or accelerator is None else accelerator.type


def mean_over_processes(values: Sequence[float]) -> list[float]:
    """The optimizer's one collective per update. Every process gets the same bits, so takes the same decisions."""
    if world_size() == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=collective_device_type())
    dist.all_reduce(totals)
    return [total / world_size() for total in totals.tolist()]
