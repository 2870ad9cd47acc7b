"""The automatic rate, and the weight of each step in the running average. docs/rule.md gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hf_emonavi.control import brake, scalar
from hf_emonavi.control.brake import Brake
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options
from hf_emonavi.control.signal import LONG_RATE

WARMUP_STEPS = 20
BODY, HEAD = "body", "head"  # the usual rate groups
FIRST_RATE = 1e-5  # the first step has nothing earlier to go by
MAX_SECOND_RATE = 1e-4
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


@dataclass(frozen=True)
class Sums:
    """One gradient g, before clipping, summed over all trained weights on all processes."""

    l1: Mapping[str, float]  # ‖g‖₁ of each rate group that has a gradient, with each tensor weighted by its rate scale
    l2: float  # ‖g‖₂
    slope: float  # ⟨g, w − w̄⟩


@dataclass(frozen=True)
class GroupRate:
    """The record of one rate group."""

    value: float = FIRST_RATE  # η₀
    size: float = 0.0  # G
    peak_size: float = 0.0


@dataclass(frozen=True)
class Rate:
    groups: Mapping[str, GroupRate] = field(default_factory=dict)
    tangent: float = 0.0  # κ
    boldness: float = FIRST_BOLDNESS  # c
    level: float = 0.0
    opening: float = 0.0  # the level after the first few steps
    variance: float = 0.0  # of the loss about the level
    spread: float = 0.0  # the largest standard deviation so far
    reach: float = 0.0  # R, the part of the loss that steps aim at
    braked_steps: float = 0.0  # the sum of 1 − f: how far the average's clock is behind
    brake: Brake = field(default_factory=Brake)


def _has_head(rate: Rate) -> bool:
    return HEAD in rate.groups and len(rate.groups) > 1


def _head_share(classes: int) -> float:
    """With few classes every batch moves every row of the output layer, so a step of one size does much more."""
    return math.sqrt(min(classes or MANY_CLASSES, MANY_CLASSES) / MANY_CLASSES)


def _caution(rate: Rate, classes: int) -> float:
    return math.sqrt(_head_share(classes)) if _has_head(rate) else 1.0


def plan(rate: Rate, step: int, classes: int) -> Rate:
    """η₀ and the brake for a step, from the steps before it. So a GPU need not wait for the host to work them out."""
    braking = brake.press(rate.brake, rate.tangent, _has_head(rate))
    aim = min(1, step / WARMUP_STEPS) * braking.factor * rate.reach
    whole = sum(max(group.size, MIN_SIZE * group.peak_size) for group in rate.groups.values())
    groups = {}
    for name, group in rate.groups.items():
        if name == HEAD and _has_head(rate):
            # The output layer takes its full rate until its logits have grown, or the body would make up for them.
            share, size = HEAD_BOLDNESS * _clip((WARMUP_STEPS / step) ** 2, _head_share(classes), 1), group.size
        else:
            share, size = rate.boldness * _caution(rate, classes), whole
        groups[name] = replace(group, value=_polyak(aim * share, size, group.value))
    return replace(rate, groups=groups, braked_steps=rate.braked_steps + 1 - braking.factor, brake=braking)


def learn(rate: Rate, step: int, loss: float, sums: Sums, passes: int, options: Options) -> Rate:
    """Take in a step's loss and gradient. `passes` counts the whole passes over the data so far."""
    surprise, slowly = loss - rate.level, max(LONG_RATE, 1 / step)
    level = rate.level + slowly * surprise
    variance = (1 - slowly) * (rate.variance + slowly * surprise * surprise)
    spread = max(rate.spread, scalar.sqrt(variance))
    groups = dict(rate.groups)
    for name, l1 in sums.l1.items():
        group = groups.get(name, GroupRate(size=l1))
        size = group.size + slowly * (l1 - group.size)
        if name == HEAD and _has_head(rate) and step > OPENING_STEPS:
            # A noisy output layer makes the body mute its features, which must not raise that noise.
            size = max(size, PEAK_DECAY * group.size)
        peak_size = max(PEAK_DECAY * group.peak_size, size) if step >= WARMUP_STEPS else 0.0
        groups[name] = replace(group, size=size, peak_size=peak_size)
    aimed = sum(group.value * group.size for group in rate.groups.values()) / rate.level if rate.level > 0 else 0.0
    return replace(
        rate,
        groups=groups,
        level=level,
        opening=level if step <= OPENING_STEPS else rate.opening,
        variance=variance,
        spread=spread,
        reach=_clip(REACH_IN_SPREADS * spread, MIN_REACH * level, level),
        brake=brake.record(rate.brake, loss, aimed, passes) if options.lr is None and options.brake else Brake(),
    )


def steer(rate: Rate, step: int, slope: float, classes: int, options: Options) -> Rate:
    """κ and c, after a step's update. Under the brake steps are short on purpose, so c must not make up for it."""
    if not (options.steer and rate.reach > 0):
        return rate
    low, high = BOLDNESS_RANGE
    progress = rate.opening / rate.level
    if _has_head(rate):  # while a fresh classifier only guesses, damage to its body does not show in κ
        high = _clip(FIRST_BOLDNESS * progress * progress, FIRST_BOLDNESS, high)
    if not options.average:  # so no κ, and nothing but shorter steps can take the noise out of the weights
        fading = FADING_BOLDNESS * math.sqrt(WARMUP_STEPS / max(step, WARMUP_STEPS))
        return replace(rate, boldness=_clip(fading, low, high)) if MEMBERS[options.member].small else rate
    tangent = rate.tangent + TANGENT_RATE * (slope / rate.reach - rate.tangent)
    target = TANGENT_TARGET * _caution(rate, classes) * (1 + 2 * _clip(progress - 1, 0, 1))
    turn = STEERING * rate.brake.factor**2 * _clip(1 - tangent / target, -1, 1)
    return replace(rate, tangent=tangent, boldness=_clip(rate.boldness * scalar.exp(turn), low, high))


def _polyak(aim: float, size: float, last: float) -> float:
    """The rate at which a step changes the loss by up to `aim`."""
    value = aim / size if size > 0 else 0.0
    return min(value, max(MAX_GROWTH * last, MAX_SECOND_RATE))


def average_weight(rate: Rate, step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return (AVERAGE_POWER + 1) * rate.brake.factor / (step - rate.braked_steps + AVERAGE_POWER)


def _clip(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
