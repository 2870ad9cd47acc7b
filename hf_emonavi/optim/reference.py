"""The update as plain formulas. Every faster path has the same last three functions, and is tested against these."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.rounding import phases, wide, write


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
    step: int  # for the rounding of 16-bit tensors

    def folded(self) -> tuple[float, float]:
        """The `lr` and `eps` with which lr·m/(√v + eps) includes the gain and both corrections."""
        root = math.sqrt(self.corrections[1])
        return self.rate * self.gain * root / self.corrections[0], self.eps * root

    def for_kernels(self) -> tuple[float, ...]:
        """Worked out in float64, since 1 − β loses most of its digits in float32."""
        (beta1, beta2), (lr, eps), keep = self.betas, self.folded(), 1 - self.rate * self.weight_decay
        return 1 / self.divisor, beta1, 1 - beta1, beta2, 1 - beta2, eps, keep, lr, self.average_weight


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


def accepts(block: Block) -> bool:
    return True


def measure(block: Block) -> tuple[float, float, float]:
    """‖g‖₁, ‖g‖₂² and ⟨g, w − w̄⟩."""
    l1 = squares = slope = 0.0
    for tensors in zip(block.weights, block.grads, block.averages or block.weights, strict=True):
        w, g, mean = map(wide, tensors)
        l1 += float(g.abs().sum())
        squares += float((g * g).sum())
        slope += float((g * (w - mean)).sum())
    return l1, squares, slope


def update(block: Block, move: Move) -> None:
    for w, g, m, v, *mean in zip(*block.columns(), strict=True):
        results = [*adam(wide(w), wide(g), wide(m), wide(v), move)]
        if mean:
            results.append(average(wide(mean[0]), results[0], move.average_weight))
        for target, result, phase in zip((w, m, v, *mean), results, phases(move.step), strict=False):
            write(target, result, phase)
