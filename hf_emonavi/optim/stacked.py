"""The matrix direction on stacks of like factors."""

from __future__ import annotations

import torch
from torch import Tensor

from hf_emonavi.optim import reference, rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.move import Move


def accepts(block: Block, move: Move | None) -> bool:
    return move is not None and move.plan.direction == "matrix"


def update(block: Block, move: Move) -> None:
    block.count_step()
    alike: dict[torch.Size, list[int]] = {}
    for row, weight in enumerate(block.weights):
        alike.setdefault(weight.shape, []).append(row)
    for rows in alike.values():
        weights, grads, states = (
            [column[row] for row in rows] for column in (block.weights, block.grads, block.states)
        )
        kept = [[state[key] for state in states] for key in ("exp_avg", "column_sq")]
        g, momentum, column_sq = (rounding.wide(torch.stack(column)) for column in (grads, *kept))
        u, *new = reference.of_factors(g.div_(move.divisor), momentum, column_sq, move)
        w = rounding.wide(torch.stack(weights)).mul_(1 - move.rate * move.weight_decay)
        _write(weights, w.sub_(u, alpha=move.rate * move.gain), move, "weight")
        _write(kept[0], new[0], move, "exp_avg")
        _write(kept[1], new[1], move, "column_sq")
        if block.averages:
            means = [block.averages[row] for row in rows]
            _write(means, rounding.wide(torch.stack(means)).lerp_(w, move.average_weight), move, "average")


def _write(targets: list[Tensor], stack: Tensor, move: Move, key: str) -> None:
    if rounding.is_narrow(targets[0]):
        for target, value in zip(targets, stack, strict=True):
            rounding.write(target, value.contiguous(), move.step, key)
    else:
        torch._foreach_copy_(targets, stack.unbind())
