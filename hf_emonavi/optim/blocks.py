"""An update's tensors on this process, sorted into blocks that a path can take in one call."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.options import Options
from hf_emonavi.optim.engine import shard_count
from hf_emonavi.optim.groups import Group, rank_axis
from hf_emonavi.optim.state import State, buffers, local, prepare

Marks = list[tuple[int, int] | None]  # which tensors the gradients were, and how often they had been written to

_BYTES, _GRAD, _LAYOUT, _DTYPE = map(attrgetter, ("nbytes", "grad", "layout", "dtype"))


@dataclass
class Block:
    """Tensors of one group, device, dtype and age, in columns. The moments' are filled only for EmoNavi."""

    group: Group
    dense: bool = True  # all are contiguous
    matrix: bool = False  # all have two or more axes; told apart only for the members that care
    shards: int = 1  # each weight is one of this many distinct pieces of a parameter
    scale: float = 1.0  # the gradients are this many times too large
    late_slope: bool = False  # its part of ⟨g, w − w̄⟩ is summed by the update, which reads those tensors anyway
    states: list[State] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    exp_avgs: list[Tensor] = field(default_factory=list)
    exp_avg_sqs: list[Tensor] = field(default_factory=list)
    averages: list[Tensor] = field(default_factory=list)
    checked: list[tuple[list[int], list[int]]] = field(default_factory=list)  # sizes, and addresses known to have them

    @property
    def rate_scale(self) -> float:
        """A factor on its automatic rate, and so on its share of ‖g‖₁."""
        return self.group.get("scale", 1.0)

    def columns(self) -> list[list[Tensor]]:
        return [self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, self.averages]

    def count_step(self, key: str = "step") -> int:
        """Add one to each tensor's number of steps, and return it."""
        count = self.states[0].get(key, 0) + 1
        for state in self.states:
            state[key] = count
        return int(count)

    def suits_kernels(self) -> bool:
        dtype = self.weights[0].dtype
        return self.dense and dtype in (torch.float32, torch.bfloat16) and self.grads[0].dtype == dtype

    def addresses(self, *columns: list[Tensor]) -> list[int]:
        """For a kernel: the sizes, then the addresses in each column, with 0s for an empty one."""
        sizes = list(map(Tensor.numel, self.grads))
        table = sizes.copy()
        for column in columns:
            found = list(map(Tensor.data_ptr, column))
            unchecked = column and column is not self.grads and (sizes, found) not in self.checked
            if unchecked and list(map(_BYTES, column)) != list(map(_BYTES, self.grads)):
                raise ValueError("A parameter no longer has the size of its gradient and optimizer state.")
            table += found or [0] * len(sizes)
        return table

    def to_measure(self) -> list[int]:
        """The table of the first pass, which reads the weights and their average only for the slope."""
        weights, averages = ([], []) if self.late_slope else (self.weights, self.averages)
        return self.addresses(weights, self.grads, [], [], averages)

    def to_update(self) -> list[int]:
        return self.addresses(self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, self.averages)


def gather(group: Group, states: dict[Tensor, State], options: Options) -> list[Block]:
    """The group's parameters that have a gradient. This runs for every tensor on every step, so it is kept lean."""
    blocks: dict[tuple[Any, ...], Block] = {}
    plain = options.member == "navi"
    needed = {"step", *buffers(group, options)}
    for param in group["params"]:
        grad, sharded = param.grad, type(param) is DTensor
        if grad is None:
            if sharded and param.requires_grad and not states[param]:  # or a sharded checkpoint would not load
                prepare(param, states[param], group, options)
            continue
        if grad.layout is not torch.strided:
            raise TypeError("EmoNAVI does not support sparse gradients. Build the embedding with sparse=False.")
        state, dtype, device = states[param], param.dtype, param.device
        sample = state.get("exp_avg", state.get("exp_avg_sq", state.get("momentum", state.get("row", param))))
        if not state.keys() >= needed or sample.dtype is not dtype or sample.device != device:
            prepare(param, state, group, options)
        weight, grad, shards = (local(param), local(grad), shard_count(param)) if sharded else (param, grad, 1)
        dense = weight.is_contiguous() and grad.is_contiguous()
        matrix = not plain and weight.ndim > 1
        counts = (
            (state["step"], "exp_avg" in state)
            if plain
            else (state["step"], state.get("fact_step"), state.get("factor_step"))
        )
        key = (counts, device, dtype, grad.dtype, dense, matrix, shards, sharded)
        block = blocks.get(key) or blocks.setdefault(key, Block(group, dense, matrix, shards))
        block.states.append(state)
        block.weights.append(weight)
        block.grads.append(grad)
    for (*_, sharded), block in blocks.items():
        columns = {"exp_avg": block.exp_avgs, "exp_avg_sq": block.exp_avg_sqs} if plain else {}
        for name, column in (columns | ({"average": block.averages} if options.average else {})).items():
            column += [state[name].to_local() if sharded else state[name] for state in block.states if name in state]
    return list(blocks.values())


class Gatherer:
    """`gather`, with a short cut for the usual step, on which a group is one block and its tensors have not moved.

    With LoRA, asking each tensor for its properties would otherwise take a third of the step. No tensor is kept.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[torch.dtype, list[tuple[list[int], list[int]]]]] = {}

    def __call__(self, index: int, group: Group, states: dict[Tensor, State], options: Options) -> list[Block]:
        if index in self._known and (block := self._as_before(index, group, states, options)):
            return [block]
        self._known.pop(index, None)
        found = gather(group, states, options)
        adam = options.is_adam and rank_axis(group, options) is None
        if len(found) == 1 and adam and not options.use_shadow and found[0].suits_kernels():
            block = found[0]
            if len(block.weights) == len(group["params"]) and all(map(is_, block.weights, group["params"])):
                block.to_update()  # checks the sizes
                self._known[index] = block.weights[0].dtype, _places(block)
        return found

    def _as_before(self, index: int, group: Group, states: dict[Tensor, State], options: Options) -> Block | None:
        dtype, places = self._known[index]
        params, grads = list(group["params"]), list(map(_GRAD, group["params"]))
        if any(map(is_, grads, repeat(None))) or set(map(_LAYOUT, grads)) != {torch.strided}:
            return None
        block = Block(group, states=list(map(states.__getitem__, params)), weights=params, grads=grads, checked=places)
        try:
            if group["betas"][0] or "exp_avg" in block.states[0]:
                block.exp_avgs = list(map(itemgetter("exp_avg"), block.states))
            block.exp_avg_sqs = list(map(itemgetter("exp_avg_sq"), block.states))
            block.averages = list(map(itemgetter("average"), block.states)) if options.average else []
        except KeyError:
            return None
        alike = set(map(_DTYPE, grads)) == {dtype} and len(set(map(itemgetter("step"), block.states))) == 1
        return block if alike and all(map(Tensor.is_contiguous, params + grads)) and _places(block) == places else None


def _places(block: Block) -> list[tuple[list[int], list[int]]]:
    sizes = list(map(Tensor.numel, block.grads))
    return [(sizes, list(map(Tensor.data_ptr, column))) for column in block.columns() if column is not block.grads]
