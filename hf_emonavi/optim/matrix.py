"""The matrix direction, for LoRA's factors: the polar factor of the momentum, between two scalings of its columns.

A factor is taken as rank × width. The method follows Muon (Jordan et al., 2024) and PoLoRA.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

BETA = 0.7  # of the Nesterov momentum
SIZE = 0.5  # the direction's root mean square
COLUMN_RATE = 0.02  # of each column's running mean square
COLUMN_POWER = 0.25
COLUMN_DAMPING = 1e-2  # of the mean column
# Of the Gram matrix's trace. It must exceed the rounding error of a float32 Gram matrix, or the iteration diverges.
POLAR_DAMPING = 1e-5


@functools.cache
def _stretches(damping: float) -> list[float]:
    """Scalings with which Newton-Schulz brings singular values in [√damping / 2, 1] to 1 soonest (Chen and Chow)."""
    found, least = [], math.sqrt(damping) / 2
    while least < 0.999:
        found.append(stretch := math.sqrt(3 / (1 + least + least * least)))
        least = stretch * least * (1.5 - 0.5 * (stretch * least) ** 2)
    return found


def inverse_root(gram: Tensor) -> Tensor:
    """A multiple of (gram + damping)^(−½) for each of a stack, by products alone, so that no device is waited for."""
    # In float64, which no setting of the user's can turn into TF32.
    wide = gram if gram.device.type == "mps" else gram.double()
    eye = torch.eye(gram.shape[-1], dtype=wide.dtype, device=gram.device)
    trace = wide.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp_min(torch.finfo(gram.dtype).tiny)
    root, inverse = torch.addcdiv(eye * POLAR_DAMPING, wide, trace, value=0.99), eye.expand_as(wide)
    for stretch in _stretches(POLAR_DAMPING):
        turn = torch.baddbmm(eye, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        root, inverse = root @ turn, turn @ inverse
    return inverse.to(gram.dtype)


def direction(g: Tensor, momentum: Tensor, column_sq: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """For stacks of rank × width: the direction, and the next momentum and mean squares of the columns."""
    tiny, entries = torch.finfo(g.dtype).tiny, math.sqrt(g.shape[1] * g.shape[2])
    momentum = momentum.lerp(g, 1 - BETA)
    column_sq = column_sq.lerp(g.square().mean(1, keepdim=True), COLUMN_RATE)  # only ratios count, so no bias does
    scale = (column_sq / (column_sq.mean(2, keepdim=True) + tiny) + COLUMN_DAMPING) ** -COLUMN_POWER
    ahead = momentum.lerp(g, 1 - BETA) * scale
    polar = inverse_root(ahead @ ahead.mT) @ ahead * scale
    before, after = (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) for x in (ahead, polar))
    # As with Adam, a gradient below eps makes a shorter step, and one of 0 none.
    return polar * (SIZE * entries * before / (before + eps * entries + tiny) / (after + tiny)), momentum, column_sq
