"""The formulas, a whole tensor at a time. It takes anything, and every other backend is tested against it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.directions import Factored
from hf_emonavi.optim.move import Move, slope

PATH = "reference"


def accepts(block: Block) -> bool:
    return True


def total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(0, dtype=rounding.widest(parts[0].device))


def measure(block: Block) -> Tensor:
    return total([torch.stack([g.abs().sum(), (g * g).sum()]) for g in map(rounding.wide, block.grads)])


def rows_and_columns(shape: torch.Size, move: Move) -> tuple[int, int]:
    """Only the factored direction tells rows from columns."""
    return (shape[0], math.prod(shape[1:])) if isinstance(move.direction, Factored) else (shape.numel(), 1)


def update(block: Block, move: Move) -> Tensor:
    columns, slopes = block.columns(move.buffers), []
    for row, weight in enumerate(block.weights):
        dtype = rounding.wide_type(weight.dtype)
        held = {key: c[row].to(dtype).reshape(1, *rows_and_columns(c[row].shape, move)) for key, c in columns.items()}
        slopes.append(slope(held))
        for key, value in move.update(held).items():
            rounding.write(columns[key][row], value.reshape(columns[key][row].shape), move.step, key)
    return total(slopes)
