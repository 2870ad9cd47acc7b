"""The automatic rate, and the weight of each step in the running average. docs/reference/rule.md gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hf_emonavi.control import brake, scalar
from hf_emonavi.control.brake import Brake
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options

BODY, HEAD = "body", "head"  # the usual rate groups
FIRST_RATE = 1e-5  # the first step has nothing earlier to go by
OPENING_STEPS = 4  # the warm-up, whose mean loss is where the run started
SLOWEST_MEAN = 0.02  # the least weight of a step in the running means
OUTLIER = 10.0  # a value counts as at most this many times its running mean
FIRST_COEFFICIENT = 0.6
COEFFICIENT_RANGE = (0.01, 4.0)
UNEARNED_COEFFICIENT = 0.08  # the ceiling of a run whose loss has not fallen
EARLY_STEPS = 16  # the ceiling is no lower than this over the step's number,
EARLY_RATE = 1.5e-3  # as far as that gives no more than this rate
SLOPE_RATE = 0.1
SLOPE_TARGET = 0.03
STEERING = 0.15  # the most that log c moves in a step
HASTY_STEPS = 48  # until then κ and c move faster, by this over the step's number
BODY_LENGTH = 0.12  # of a step beside a head, in units of c
HEAD_SLOPE_TARGET = 0.3
HEAD_LENIENCE = 16.0  # of the brake. With few rows to a class, learning the rows is learning the class
MANY_CLASSES = 64
FADING_FROM = 36  # the step at which a member with no average has the first coefficient
AVERAGE_POWER = 8
MOST_MOMENTUM = 0.95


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
    size: float = 0.0  # G, the root mean square of ‖g‖₁
    last: float = 0.0  # the latest ‖g‖₁
    polyak: float = 0.0  # Λ/G, held back where it rises quickly


@dataclass(frozen=True)
class Rate:
    groups: Mapping[str, GroupRate] = field(default_factory=dict)
    count: int = 0  # of the steps in the running means
    level: float = 0.0  # Λ, the mean loss
    opening: float = 0.0  # Λ₀
    norm: float = 0.0  # N, the mean ‖g‖₂
    stride: float = 0.0  # U, the lowest mean of ‖g‖₂/‖g‖₁: about the rate at which a step has a length of 1
    slope: float = 0.0  # κ
    coefficient: float = FIRST_COEFFICIENT  # c
    braked_steps: float = 0.0  # the sum of 1 − f: how far the average's clock is behind
    brake: Brake = field(default_factory=Brake)


def has_head(rate: Rate) -> bool:
    return HEAD in rate.groups and len(rate.groups) > 1


def _loss_left(rate: Rate) -> float:
    return min(1, rate.level / rate.opening) if rate.opening > 0 else 1.0


def momentum(rate: Rate) -> float:
    """μ, for a direction that has none of its own. A run earns it by the loss that it has won."""
    return 0.0 if has_head(rate) else min(1 - _loss_left(rate), MOST_MOMENTUM)


def slope_weight(rate: Rate) -> float:
    """Such a direction zigzags once the loss has fallen far. The average takes that out, so κ should not count it."""
    return 1.0 if has_head(rate) else max(scalar.sqrt(_loss_left(rate)), SLOPE_TARGET)


def ceiling(rate: Rate) -> float:
    """The most that c counts for. Long steps fit a batch's noise, which pays only where there is much to learn."""
    if not (rate.count and rate.level > 0):
        return UNEARNED_COEFFICIENT
    progress = _clip(rate.opening / rate.level, 1, OUTLIER)
    earned = UNEARNED_COEFFICIENT * progress**4 * max(1, rate.norm / rate.level)
    # The first steps cannot yet show what there is to learn.
    polyak = max((group.polyak for group in rate.groups.values()), default=0.0)
    early = min(EARLY_STEPS / rate.count, EARLY_RATE / polyak) if polyak > 0 else 0.0
    return min(max(earned, early), COEFFICIENT_RANGE[1])


def _share_of_classes(classes: int) -> float:
    """h. With few classes every batch moves every row of the output layer, so a step of one size does much more."""
    return math.sqrt(min(classes or MANY_CLASSES, MANY_CLASSES) / MANY_CLASSES)


def _full_rate(rate: Rate, name: str, classes: int) -> float:
    """A group's η₀ with no warm-up and no brake."""
    if not has_head(rate):
        return min(rate.coefficient, ceiling(rate)) * rate.groups[name].polyak / len(rate.groups)
    if name == HEAD:
        return rate.coefficient * _share_of_classes(classes) ** 1.5 * rate.groups[name].polyak
    # A head that grows multiplies the body's gradient, so Λ/G would stop the body just as it has most to learn.
    return rate.coefficient * BODY_LENGTH * scalar.sqrt(_loss_left(rate)) * rate.stride


def plan(rate: Rate, classes: int) -> Rate:
    """η₀ of each group for the next step, from the steps before it. So a GPU need not wait for the host."""
    factor, groups = rate.brake.factor, {}
    for name, group in rate.groups.items():
        value = min(1, (rate.count + 1) / OPENING_STEPS) * factor * _full_rate(rate, name, classes)
        groups[name] = replace(group, value=min(value, max(OPENING_STEPS * group.value, OUTLIER * FIRST_RATE)))
    return replace(rate, groups=groups, braked_steps=rate.braked_steps + 1 - factor)


def learn(rate: Rate, loss: float, sums: Sums) -> Rate:
    """Take a step's loss and gradient into the running means. An outlier is cut down here, and never in the update."""
    count = rate.count + 1
    if count == 1 or not rate.level > 0 or (count == 2 and rate.level > OUTLIER * loss):  # the first may be the outlier
        groups = {name: replace(group, size=0.0) for name, group in rate.groups.items()}
        rate, count = replace(rate, groups=groups, level=loss, norm=sums.l2), 1
    opening = count <= OPENING_STEPS
    weight = 1 / count if opening else max(OPENING_STEPS / (count + OPENING_STEPS**2), SLOWEST_MEAN)
    highest = OUTLIER * max(rate.level, rate.opening)
    most = OUTLIER * loss / rate.level if 0 < rate.level < loss <= highest else OUTLIER  # a hard row is no outlier
    loss = min(loss, highest)
    level, groups = rate.level + weight * (loss - rate.level), dict(rate.groups)
    for name, l1 in sums.l1.items():
        group = groups.get(name, GroupRate())
        counted = min(l1, most * max(group.size, group.last))  # two in a row are no outlier
        size = scalar.sqrt((1 - weight) * group.size**2 + weight * counted**2) if group.size > 0 else l1
        polyak = level / size if size > 0 else 0.0
        # Steps that are too long can silence a layer. Its gradient then shrinks, which must not lengthen them.
        # A head's shrinks with every class that it has learnt, and a longer step would unlearn the rare ones.
        if not opening and group.polyak > 0:
            polyak = min(polyak, group.polyak * (1 if name == HEAD else 1 + weight / 2))
        groups[name] = replace(group, size=size, last=l1, polyak=polyak)
    norm = rate.norm + weight * (min(sums.l2, most * rate.norm) - rate.norm) if rate.norm > 0 else sums.l2
    stride, body = rate.stride, sum(l1 for name, l1 in sums.l1.items() if name != HEAD)
    if body > 0:
        mean = stride + weight * (sums.l2 / body - stride) if stride > 0 else sums.l2 / body
        stride = min(mean, stride) if stride > 0 and not opening else mean
    first = level if opening else rate.opening
    return replace(rate, groups=groups, count=count, level=level, opening=first, norm=norm, stride=stride)


def steer(rate: Rate, slope: float, classes: int, options: Options) -> Rate:
    """κ and c, after a step's update. Under the brake steps are short on purpose, so c must not make up for it."""
    if not (options.steer and rate.level > 0):
        return rate
    target, highest = SLOPE_TARGET, max(FIRST_COEFFICIENT, ceiling(rate))
    if has_head(rate):  # damage to the body does not show in κ while the head is learning, so c stays low
        target, highest = HEAD_SLOPE_TARGET * _share_of_classes(classes), FIRST_COEFFICIENT
    elif all(OUTLIER * group.last < group.size for group in rate.groups.values()):
        highest = min(highest, rate.coefficient)  # at a minimum κ is 0 too, and longer steps would only leave it
    if options.average:
        haste = max(1, HASTY_STEPS / rate.count)
        heard = _clip(slope / rate.level, -2, 2)
        rate = replace(rate, slope=rate.slope + min(1, haste * SLOPE_RATE) * (heard - rate.slope))
        turn = rate.brake.factor**2 * _clip(haste * (target - rate.slope), -STEERING, STEERING)
        wanted = rate.coefficient * scalar.exp(turn)
    elif MEMBERS[options.member].small:  # there is no κ, and only shorter steps take the noise out of the weights
        wanted = FIRST_COEFFICIENT * math.sqrt(FADING_FROM / rate.count)
    else:
        return rate
    return replace(rate, coefficient=_clip(wanted, COEFFICIENT_RANGE[0], highest))


def watch_passes(rate: Rate, loss: float, passes: int, classes: int) -> Rate:
    """The brake, after a step. `passes` counts the whole passes over the data so far."""
    aimed = sum(group.value * group.size for group in rate.groups.values()) / rate.level if rate.level > 0 else 0.0
    recorded = brake.record(rate.brake, min(loss, OUTLIER * rate.level), aimed, passes, rate.opening)
    lenience = HEAD_LENIENCE * _share_of_classes(classes) if has_head(rate) else 1.0
    return replace(rate, brake=brake.press(recorded, lenience))


def average_weight(rate: Rate, step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return (AVERAGE_POWER + 1) * rate.brake.factor / (step - rate.braked_steps + AVERAGE_POWER)


def _clip(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
