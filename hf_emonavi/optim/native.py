"""The CPU kernel, which is compiled when the package is installed, if there is a compiler."""

from __future__ import annotations

import math
import struct

import torch

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.state import buffer, local

try:
    from hf_emonavi.optim import _native
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

_DIRECTIONS = ("adam", "factor", "sign", "cautious", "soft", "unit soft")


def accepts(block: Block, move: Move | None) -> bool:
    has_rule = (
        move is None or move.options.is_adam or not (move.options.amsgrad or rounding.is_narrow(block.weights[0]))
    )
    return AVAILABLE and block.suits_kernels() and block.weights[0].is_cpu and has_rule


def _arguments(block: Block, table: list[int]) -> tuple[bytes, bool, int]:
    return struct.pack(f"{len(table)}q", *table), rounding.is_narrow(block.weights[0]), torch.get_num_threads()


def measure(block: Block) -> tuple[float, float, float]:
    return _native.measure(*_arguments(block, block.to_measure()))


def update(block: Block, move: Move) -> float | None:
    torch.autograd.graph.increment_version(block.weights)
    if not move.options.is_adam:
        _update_member(block, move)
        return None
    table = _arguments(block, block.to_update())
    scalars = struct.pack("9f", *move.for_kernels(block.count_step()))
    return _native.update(*table, scalars, struct.pack("4i", *rounding.phases(move.step)))


def _update_member(block: Block, move: Move) -> None:
    plan, adam, blank = move.plan, move.plan.direction == "adam", [0] * len(block.weights)
    table, sizes = block.addresses(block.weights, block.grads, block.averages), list(map(torch.numel, block.grads))
    rows = [weight.shape[0] for weight in block.weights] if plan.factor else [1] * len(blank)
    lengths = {"row": rows, "column": [math.prod(weight.shape[1:]) for weight in block.weights]} if plan.factor else {}
    first = adam and (plan.betas[0] > 0 or f"{plan.prefix}exp_avg" in block.states[0])
    used = {f"{plan.prefix}exp_avg": first, f"{plan.prefix}exp_avg_sq": adam, "momentum": plan.blend}
    for key, is_used in (used | {"row": plan.factor, "column": plan.factor}).items():
        column = [local(buffer(w, state, key)) for w, state in zip(block.weights, block.states, strict=True) if is_used]
        if column and [tensor.nbytes // 4 for tensor in column] != lengths.get(key, sizes):
            raise ValueError("A parameter no longer has the size of its optimizer state.")
        table += map(torch.Tensor.data_ptr, column) if column else blank

    count = block.count_step(f"{plan.prefix}step") if adam else block.count_step("factor_step") if plan.factor else 0
    p, q = plan.blend or (0.0, 0.0)
    least = {"gradient": move.threshold, "square": 0 if plan.factor else math.sqrt(move.threshold), None: 0}[
        plan.filter
    ]
    direction = "unit soft" if plan.direction == "soft" and move.options.unit_soft else plan.direction
    scalars = (
        *(*move.for_kernels(count), p, 1 - p, q, 1 - q),
        1 / move.correction(plan.betas[0], count) if plan.factor else 1,
        *(least, move.threshold if plan.filter else -1, _DIRECTIONS.index(direction)),
    )
    table += rows
    _native.update_member(struct.pack(f"{len(table)}q", *table), torch.get_num_threads(), struct.pack("17f", *scalars))
