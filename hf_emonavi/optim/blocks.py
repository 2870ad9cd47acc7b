"""An update's tensors on this process, sorted into blocks that a path can take in one call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.options import Options
from hf_emonavi.optim.engine import shard_count
from hf_emonavi.optim.state import State, local, prepare

Group = dict[str, Any]


@dataclass
class Block:
    """Tensors of one group, device, dtype and age, in columns. `averages` is empty if there are none."""

    group: Group
    dense: bool = True  # all are contiguous
    shards: int = 1  # each weight is one of this many distinct pieces of a parameter
    scale: float = 1.0  # the gradients are this many times too large
    states: list[State] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    exp_avgs: list[Tensor] = field(default_factory=list)
    exp_avg_sqs: list[Tensor] = field(default_factory=list)
    averages: list[Tensor] = field(default_factory=list)

    def columns(self) -> list[list[Tensor]]:
        return [self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, *([self.averages] if self.averages else [])]

    def suits_kernels(self) -> bool:
        dtype = self.weights[0].dtype
        return self.dense and dtype in (torch.float32, torch.bfloat16) and self.grads[0].dtype == dtype

    def addresses(self, moments: bool) -> list[int]:
        """For a kernel: the sizes, then each column's addresses, with 0s for a column that it will not need."""
        table, lengths = list(map(Tensor.numel, self.weights)), [weight.nbytes for weight in self.weights]
        for column in (self.weights, self.grads, self.exp_avgs * moments, self.exp_avg_sqs * moments, self.averages):
            if column and column is not self.weights and [tensor.nbytes for tensor in column] != lengths:
                raise ValueError("A parameter no longer has the size of its gradient and optimizer state.")
            table += map(Tensor.data_ptr, column) if column else [0] * len(lengths)
        return table


def gather(group: Group, states: dict[Tensor, State], options: Options) -> list[Block]:
    """The group's parameters that have a gradient. This runs for every tensor on every step, so it is kept lean."""
    blocks: dict[tuple[Any, ...], Block] = {}
    keys = 3 + options.average + 2 * options.use_shadow
    for param in group["params"]:
        grad, sharded = param.grad, type(param) is DTensor
        if grad is None:
            if sharded and param.requires_grad and not states[param]:  # or a sharded checkpoint would not load
                prepare(param, states[param], options)
            continue
        if grad.layout is not torch.strided:
            raise TypeError("EmoNAVI does not support sparse gradients. Build the embedding with sparse=False.")
        state, dtype, device = states[param], param.dtype, param.device
        if len(state) != keys or state["exp_avg"].dtype is not dtype or state["exp_avg"].device != device:
            prepare(param, state, options)
        weight, grad, shards = (local(param), local(grad), shard_count(param)) if sharded else (param, grad, 1)
        dense = weight.is_contiguous() and grad.is_contiguous()
        key = (state["step"], device, dtype, grad.dtype, dense, shards, sharded)
        block = blocks.get(key) or blocks.setdefault(key, Block(group, dense, shards))
        block.states.append(state)
        block.weights.append(weight)
        block.grads.append(grad)
    for (*_, sharded), block in blocks.items():
        names = ("exp_avg", "exp_avg_sq", "average")[: 2 + options.average]
        for name, column in zip(names, (block.exp_avgs, block.exp_avg_sqs, block.averages), strict=False):
            column += [state[name].to_local() if sharded else state[name] for state in block.states]
    return list(blocks.values())
