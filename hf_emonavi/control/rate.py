"""The automatic rate, and the weight of each step in the running average."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hf_emonavi.control.options import Options
from hf_emonavi.control.signal import LONG_RATE, Signal

WARMUP_STEPS = 20
MAX_GROWTH = 2.0  # of the rate, in one step


@dataclass(frozen=True)
class Sums:
    """One gradient g, before clipping, summed over all trained weights on all processes."""

    l1: float  # ‖g‖₁
    l2: float  # ‖g‖₂
    slope: float  # ⟨g, w − w̄⟩
    head_l1: float = 0.0  # the part of ‖g‖₁ that is in a classifier's output layer


@dataclass(frozen=True)
class Rate:
    value: float = 0.0  # η₀
    size: float = 0.0  # G
    tangent: float = 0.0  # κ
    boldness: float = 0.3  # c
    head_value: float = 0.0  # η₀ of the output layer
    head_size: float = 0.0  # its G


def advance(rate: Rate, before: Signal, after: Signal, loss: float, sums: Sums, passes: int, options: Options) -> Rate:
    """The rate for this step. `before` and `after` are the signal without and with this step's loss.

    `passes` counts the whole passes over the data so far. This runs at a fixed rate too, where `value` goes unused.
    """
    step = after.count
    tangent, boldness = rate.tangent, rate.boldness
    level = before.long if before.count else loss
    if options.steer and options.average and level > 0:
        tangent += 0.1 * (sums.slope / level - tangent)
        boldness = _clip(boldness * math.exp(0.03 * _clip(1 - tangent / 0.04, -1, 1)), 0.02, 4)
    size = rate.size + max(LONG_RATE, 1 / step) * (sums.l1 - rate.size)
    value = boldness * after.long / size * min(1, step / WARMUP_STEPS) if size > 0 else 0.0
    if rate.value > 0:
        value = min(value, MAX_GROWTH * rate.value)
    head_size = rate.head_size + max(LONG_RATE, 1 / step) * (sums.head_l1 - rate.head_size)
    head_value = 0.3 * after.long / head_size * min(1, step / WARMUP_STEPS) if head_size > 0 else value
    if rate.head_value > 0:
        head_value = min(head_value, MAX_GROWTH * rate.head_value)
    return Rate(value, size, tangent, boldness, head_value, head_size)


def average_weight(rate: Rate, step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return 9 / (step + 8)


def _clip(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
