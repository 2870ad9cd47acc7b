"""An update's tensors on this process, sorted into blocks that a backend can take in one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.options import Options
from hf_emonavi.optim.groups import Part
from hf_emonavi.optim.sharding.dtensor import local, shard_count
from hf_emonavi.optim.state import State, buffers, prepare

_BYTES = attrgetter("nbytes")


@dataclass
class Block:
    """Tensors of one part, device, dtype and age, in columns."""

    part: Part
    dense: bool = True  # all are contiguous
    matrix: bool = False  # all have two or more axes; told apart only for the members that care
    shards: int = 1  # each weight is one of this many distinct pieces of a parameter
    loss_scale: float = 1.0  # the gradients are this many times too large
    params: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)  # this process's part of each parameter
    grads: list[Tensor] = field(default_factory=list)
    directions: list[Tensor] = field(default_factory=list)  # where they are worked out before the backend's sweep

    def add(self, param: Tensor, state: State, weight: Tensor, grad: Tensor) -> None:
        self.params.append(param)
        self.states.append(state)
        self.weights.append(weight)
        self.grads.append(grad)

    def column(self, key: str) -> list[Tensor]:
        """Each tensor's buffer of this name, or none if they have none."""
        found = list(map(itemgetter(key), self.states)) if key in self.states[0] else []
        return list(map(local, found)) if found and type(found[0]) is DTensor else found

    def columns(self, keys: Sequence[str]) -> dict[str, list[Tensor]]:
        """All that an update with these buffers reads."""
        found = {"weight": self.weights, "grad": self.grads, "direction": self.directions}
        found |= {key: self.column(key) for key in (*keys, "average")}
        return {key: column for key, column in found.items() if column}

    def only(self, rows: Sequence[int]) -> Block:
        names = ("params", "states", "weights", "grads")
        chosen: dict[str, Any] = {name: [getattr(self, name)[row] for row in rows] for name in names}
        return replace(self, **chosen)

    def suits_kernels(self) -> bool:
        dtype = self.weights[0].dtype
        return self.dense and dtype in (torch.float32, torch.bfloat16) and self.grads[0].dtype == dtype

    def table(self, *columns: list[Tensor]) -> list[int]:
        """For a kernel: the sizes, then the addresses of the gradients and of each column, 0 for an empty one."""
        sizes, width = list(map(_BYTES, self.grads)), self.grads[0].itemsize
        table = [*(size // width for size in sizes), *map(Tensor.data_ptr, self.grads)]
        for column in columns:
            if column and list(map(_BYTES, column)) != sizes:
                raise ValueError("A parameter no longer has the size of its gradient and optimizer state.")
            table += map(Tensor.data_ptr, column) if column else [0] * len(sizes)
        return table

    def kernel_columns(self, moments: Sequence[str]) -> list[list[Tensor]]:
        """For a kernel's update: the weights, both moments and the average. A given direction is a first moment."""
        first, second = (self.directions, []) if self.directions else map(self.column, moments[:2])
        return [self.weights, first, second, self.column("average")]


def gather(part: Part, states: dict[Tensor, State], options: Options) -> list[Block]:
    """The part's parameters that have a gradient. This runs for every tensor on every step, so it is kept lean."""
    blocks: dict[tuple[Any, ...], Block] = {}
    plain, keys = options.member == "navi", buffers(part.group, bool(part.rank_axes), options)
    needed = {"step", *keys}
    for row, param in enumerate(part.params):
        grad, sharded = param.grad, type(param) is DTensor
        if grad is None and not (sharded and param.requires_grad):  # a sharded checkpoint needs state for all
            continue
        state, dtype, device = states[param], param.dtype, param.device
        sample = state.get(keys[0], param) if keys else next(filter(torch.is_tensor, state.values()), param)
        if (
            not state.keys() >= needed
            or sample.dtype is not dtype
            or sample.device != device
            or (part.rank_axes and type(sample) is DTensor)
        ):
            prepare(param, state, part.group, part.rank_axes[row] if part.rank_axes else None, options)
        if grad is None:
            continue
        if grad.layout is not torch.strided:
            raise TypeError("EmoNAVI does not support sparse gradients. Build the embedding with sparse=False.")
        weight, grad, shards = (local(param), local(grad), shard_count(param)) if sharded else (param, grad, 1)
        dense, matrix = weight.is_contiguous() and grad.is_contiguous(), not plain and weight.ndim > 1
        age = state["step"] if plain else (state["step"], state.get("fact_step"), state.get("factor_step"))
        layout = (param.device_mesh, param.placements) if type(param) is DTensor else None
        key = (age, len(state), device, dtype, grad.dtype, dense, matrix, layout)
        block = blocks.get(key) or blocks.setdefault(key, Block(part, dense, matrix, shards))
        block.add(param, state, weight, grad)
    return list(blocks.values())
