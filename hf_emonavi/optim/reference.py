"""The update as plain formulas. Every faster path is tested against this one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_emonavi.optim.slots import Slot


@dataclass(frozen=True)
class Move:
    """The scalars of one update."""

    rate: float  # η₀
    gain: float  # k
    betas: tuple[float, float]
    eps: float
    weight_decay: float  # λ
    corrections: tuple[float, float]  # 1 − βᵗ for each moment, or 1
    divisor: float  # of the gradient, to unscale and clip it
    average_weight: float


def adam(w: Tensor, g: Tensor, m: Tensor, v: Tensor, move: Move) -> tuple[Tensor, Tensor, Tensor]:
    """The next w, m and v."""
    (beta1, beta2), (correction1, correction2) = move.betas, move.corrections
    g = g / move.divisor
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    direction = (m / correction1) / ((v / correction2).sqrt() + move.eps)
    return w * (1 - move.rate * move.weight_decay) - move.rate * move.gain * direction, m, v


def average(mean: Tensor, w: Tensor, weight: float) -> Tensor:
    return mean + weight * (w - mean)


def shadow(w: Tensor, h: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The next w and shadow h on an excited step."""
    w = (1 - abs(sigma)) * w + abs(sigma) * h
    return w, h + 0.05 * (w - h)


def measure(slots: Sequence[Slot]) -> Tensor:
    """‖g‖₁, ‖g‖₂² and ⟨g, w − w̄⟩ of slots on one device, in rows that are still to be added up."""
    rows = []
    for slot in slots:
        g = slot.grad.to(slot.weight.dtype)
        mean = slot.weight if slot.average is None else slot.average
        rows.append(torch.stack([g.abs().sum(), (g * g).sum(), (g * (slot.weight - mean)).sum()]))
    return torch.stack(rows)


def update(slots: Sequence[Slot], move: Move) -> None:
    for slot in slots:
        w, m, v = adam(slot.weight, slot.grad.to(slot.weight.dtype), slot.exp_avg, slot.exp_avg_sq, move)
        slot.weight.copy_(w)
        slot.exp_avg.copy_(m)
        slot.exp_avg_sq.copy_(v)
        if slot.average is not None:
            slot.average.copy_(average(slot.average, w, move.average_weight))
        if slot.narrow is not None:
            slot.narrow.copy_(w)
