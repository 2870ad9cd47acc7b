"""The automatic rate, and the weight of each step in the running average. docs/rule.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from hf_emonavi.control import brake, scalar
from hf_emonavi.control.brake import Brake
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options
from hf_emonavi.control.signal import LONG_RATE, Signal

WARMUP_STEPS = 20
MAX_FIRST_RATE = 1e-4  # the first step has no history to be bounded by
MAX_GROWTH = 2.0  # of the rate, in one step
MIN_SIZE = 0.25  # of its peak since the warm-up
PEAK_DECAY = 0.999  # so that one huge gradient does not slow a run for good
REACH_IN_SPREADS = 12.0
MIN_REACH = 0.2  # of the loss
TANGENT_RATE = 0.1
TANGENT_TARGET = 0.02  # before any progress; it triples as the loss halves
STEERING = 0.03  # the most that log c moves in a step
FIRST_BOLDNESS = 0.3
FADING_BOLDNESS = 0.9
BOLDNESS_RANGE = (0.02, 4.0)
HEAD_BOLDNESS = 0.15
MANY_CLASSES = 64
AVERAGE_POWER = 8
OPENING_STEPS = 5
TRUSTED_STEPS = 10
USUAL_SPREADS = 3.0
USUAL_RATIO = 1.5  # to L
TRUST_POWER = 8
MIN_TRUST = 1e-12


@dataclass(frozen=True)
class Sums:
    """One gradient g, before clipping, summed over all trained weights on all processes."""

    l1: float  # ‖g‖₁
    l2: float  # ‖g‖₂
    slope: float  # ⟨g, w − w̄⟩, without the tensors for which the update's own pass takes it
    head_l1: float = 0.0  # the part of ‖g‖₁ that is in a classifier's output layer


@dataclass(frozen=True)
class Rate:
    value: float = 0.0  # η₀
    size: float = 0.0  # G
    peak_size: float = 0.0
    tangent: float = 0.0  # κ
    boldness: float = FIRST_BOLDNESS  # c
    head_value: float = 0.0  # η₀ of the output layer
    head_size: float = 0.0  # its G
    head_share: float = 1.0  # h, which is less for few classes
    trust: float = 1.0  # τ, the weight of this step's gradient and loss
    level: float = 0.0  # L without the batches that were not trusted
    opening: float = 0.0  # the level after the first few steps
    variance: float = 0.0  # of the loss about the level
    spread: float = 0.0  # the largest standard deviation so far
    reach: float = 0.0  # R, the part of the loss that steps aim at
    braked_steps: float = 0.0  # the sum of 1 − f: how far the average's clock is behind
    brake: Brake = field(default_factory=Brake)


def advance(rate: Rate, before: Signal, after: Signal, loss: float, sums: Sums, passes: int, options: Options) -> Rate:
    """The record of this step. `before` and `after` are the signal without and with this step's loss.

    `passes` counts the whole passes over the data so far. This runs at a fixed rate too, where `value` goes unused.
    """
    step, usual = after.count, usual_loss(rate, before, options)
    trust = max((usual / loss) ** TRUST_POWER, MIN_TRUST) if loss > usual else 1.0
    if step == 1:  # there is nothing earlier to go by
        return plan(_learn(rate, step, loss, trust, sums, passes, options), step)
    return _learn(plan(rate, step), step, loss, trust, sums, passes, options)


def for_classes(rate: Rate, classes: int) -> Rate:
    """With few classes every batch moves every row of the output layer, so a step of one size does much more."""
    return replace(rate, head_share=math.sqrt(_clip(classes, 1, MANY_CLASSES) / MANY_CLASSES))


def _caution(rate: Rate) -> float:
    return math.sqrt(rate.head_share) if rate.head_size > 0 else 1.0


def plan(rate: Rate, step: int) -> Rate:
    """η₀ and the brake for a step, from the steps before it. So a GPU need not wait for the host to work them out."""
    braking = brake.press(rate.brake, rate.tangent, rate.head_size > 0)
    aim = min(1, step / WARMUP_STEPS) * braking.factor * rate.reach
    body = rate.boldness * _caution(rate)
    # The output layer takes its full rate until its logits have grown, or the body would have to make up for them.
    head = HEAD_BOLDNESS * _clip((WARMUP_STEPS / step) ** 2, rate.head_share, 1)
    value = _polyak(aim * body, max(rate.size, MIN_SIZE * rate.peak_size), rate.value)
    head_value = _polyak(aim * head, rate.head_size, rate.head_value) if rate.head_size else value
    braked_steps = rate.braked_steps + 1 - braking.factor
    return replace(rate, value=value, head_value=head_value, trust=1.0, braked_steps=braked_steps, brake=braking)


def usual_loss(rate: Rate, before: Signal, options: Options) -> float:
    """u, the highest loss that is trusted in full. L hears every loss, so a lasting rise becomes the usual."""
    usual = max(rate.level + USUAL_SPREADS * rate.spread, USUAL_RATIO * before.long)
    judges = options.lr is None and options.alpha > 0 and before.count >= TRUSTED_STEPS and usual > 0
    return usual if judges else math.inf


def _learn(rate: Rate, step: int, loss: float, trust: float, sums: Sums, passes: int, options: Options) -> Rate:
    surprise, slowly = loss - rate.level, trust * max(LONG_RATE, 1 / step)
    level = rate.level + slowly * surprise
    variance = (1 - slowly) * (rate.variance + slowly * surprise * surprise)
    spread = max(rate.spread, scalar.sqrt(variance))
    size = rate.size + slowly * (sums.l1 - rate.size)
    head_size = rate.head_size + slowly * (sums.head_l1 - rate.head_size)
    if step > OPENING_STEPS:  # a noisy output layer makes the body mute its features, which must not raise that noise
        head_size = max(head_size, PEAK_DECAY * rate.head_size)
    heard = loss - (1 - trust) * surprise
    aimed = (rate.value * rate.size + rate.head_value * rate.head_size) / rate.level if rate.level > 0 else 0.0
    return replace(
        rate,
        size=size,
        peak_size=max(PEAK_DECAY * rate.peak_size, size) if step >= WARMUP_STEPS else 0.0,
        head_size=head_size,
        trust=trust,
        level=level,
        opening=level if step <= OPENING_STEPS else rate.opening,
        variance=variance,
        spread=spread,
        reach=_clip(REACH_IN_SPREADS * spread, MIN_REACH * level, level),
        brake=brake.record(rate.brake, heard, aimed, passes) if options.lr is None and options.brake else Brake(),
    )


def steer(rate: Rate, step: int, slope: float, options: Options) -> Rate:
    """κ and c, after a step's update. Under the brake steps are short on purpose, so c must not make up for it."""
    if not (options.steer and rate.reach > 0):
        return rate
    low, high = BOLDNESS_RANGE
    progress = rate.opening / rate.level
    if rate.head_size > 0:  # while a fresh classifier only guesses, damage to its body does not show in κ
        high = _clip(FIRST_BOLDNESS * progress * progress, FIRST_BOLDNESS, high)
    if not options.average:  # so no κ, and nothing but shorter steps can take the noise out of the weights
        fading = FADING_BOLDNESS * math.sqrt(WARMUP_STEPS / max(step, WARMUP_STEPS))
        return replace(rate, boldness=_clip(fading, low, high)) if MEMBERS[options.member].small else rate
    tangent = rate.tangent + TANGENT_RATE * rate.trust * (slope / rate.reach - rate.tangent)
    target = TANGENT_TARGET * _caution(rate) * (1 + 2 * _clip(progress - 1, 0, 1))
    turn = STEERING * rate.trust * rate.brake.factor**2 * _clip(1 - tangent / target, -1, 1)
    return replace(rate, tangent=tangent, boldness=_clip(rate.boldness * scalar.exp(turn), low, high))


def _polyak(aim: float, size: float, last: float) -> float:
    """The rate at which a step changes the loss by up to `aim`."""
    value = aim / size if size > 0 else 0.0
    return min(value, MAX_GROWTH * last if last > 0 else MAX_FIRST_RATE)


def average_weight(rate: Rate, step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return (AVERAGE_POWER + 1) * rate.brake.factor / (step - rate.braked_steps + AVERAGE_POWER)


def _clip(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
