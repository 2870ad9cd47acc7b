"""What the optimizer needs to know about where its weights live."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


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


def average_over_processes(values: Tensor) -> None:
    """In place, and on their own device if the backend allows. Every process gets the same bits, so decides alike."""
    if world_size() > 1:
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
        # Otherwise the weights are offloaded, by an engine that has set the current device.
        shared = values if values.device.type in kinds else values.to(kinds[0])
        dist.all_reduce(shared)
        torch.div(shared.to(values.device), world_size(), out=values)
