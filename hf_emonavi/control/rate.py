"""The automatic rate, and the weight of each step in the running average. docs/rule.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hf_emonavi.control import brake
from hf_emonavi.control.brake import Brake
from hf_emonavi.control.options import Options
from hf_emonavi.control.signal import LONG_RATE, Signal

WARMUP_STEPS = 20
MAX_FIRST_RATE = 1e-4  # the first step has no history to be bounded by
MAX_GROWTH = 2.0  # of the rate, in one step
REACH_IN_SPREADS = 12.0
MIN_REACH = 0.1  # of the loss
TANGENT_RATE = 0.1
TANGENT_TARGET = 0.04
STEERING = 0.03  # the most that log c moves in a step
FIRST_BOLDNESS = 0.3
BOLDNESS_RANGE = (0.02, 4.0)
HEAD_BOLDNESS = 0.3
AVERAGE_POWER = 8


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
    boldness: float = FIRST_BOLDNESS  # c
    head_value: float = 0.0  # η₀ of the output layer
    head_size: float = 0.0  # its G
    variance: float = 0.0  # of the loss about L
    spread: float = 0.0  # the largest standard deviation so far
    reach: float = 0.0  # R, the part of the loss that steps aim at
    braked_steps: float = 0.0  # the sum of 1 − f: how far the average's clock is behind
    brake: Brake = field(default_factory=Brake)


def advance(rate: Rate, before: Signal, after: Signal, loss: float, sums: Sums, passes: int, options: Options) -> Rate:
    """The rate for this step. `before` and `after` are the signal without and with this step's loss.

    `passes` counts the whole passes over the data so far. This runs at a fixed rate too, where `value` goes unused.
    """
    step = after.count
    slowly = max(LONG_RATE, 1 / step)
    braking = brake.advance(rate.brake, loss, passes) if options.brake and options.lr is None else Brake()
    tangent, boldness = _steer(rate, sums.slope, braking.factor, options)

    variance = (1 - slowly) * (rate.variance + slowly * (loss - before.long) * (loss - before.long))
    spread = max(rate.spread, math.sqrt(variance))
    reach = _clip(REACH_IN_SPREADS * spread, MIN_REACH * after.long, after.long)

    share = min(1, step / WARMUP_STEPS) * braking.factor
    size = rate.size + slowly * (sums.l1 - rate.size)
    head_size = rate.head_size + slowly * (sums.head_l1 - rate.head_size)
    value = _polyak(share * boldness * reach, size, rate.value)
    head_value = _polyak(share * HEAD_BOLDNESS * after.long, head_size, rate.head_value) if head_size else value
    braked_steps = rate.braked_steps + 1 - braking.factor
    return Rate(value, size, tangent, boldness, head_value, head_size, variance, spread, reach, braked_steps, braking)


def _steer(rate: Rate, slope: float, factor: float, options: Options) -> tuple[float, float]:
    """κ and c. Under the brake steps are short on purpose, so c must not make up for it."""
    if not (options.steer and options.average):
        return rate.tangent, rate.boldness
    tangent = rate.tangent + TANGENT_RATE * ((slope / rate.reach if rate.reach > 0 else 0.0) - rate.tangent)
    turn = STEERING * factor * _clip(1 - tangent / TANGENT_TARGET, -1, 1)
    return tangent, _clip(rate.boldness * math.exp(turn), *BOLDNESS_RANGE)


def _polyak(aim: float, size: float, last: float) -> float:
    """The rate at which a step changes the loss by up to `aim`."""
    value = aim / size if size > 0 else 0.0
    return min(value, MAX_GROWTH * last if last > 0 else MAX_FIRST_RATE)


def average_weight(rate: Rate, step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return (AVERAGE_POWER + 1) * rate.brake.factor / (step - rate.braked_steps + AVERAGE_POWER)


def _clip(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
