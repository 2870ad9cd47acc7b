"""The automatic learning rate, and the weight of each step in the running average.

A step at the rate η changes the loss by up to about η·‖g‖₁. So each policy picks a change in the loss to aim at, and
divides it by that norm. docs/reference/rule.md gives the reasons, and docs/results/quality.md what each part is worth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from hf_emonavi.control import scalar
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options

BODY, HEAD = "body", "head"  # the usual rate groups

FIRST_RATE = 1e-5  # the first step has nothing earlier to go by
GROWTH = 4.0  # the most that a rate is multiplied by in a step
FIRST_STEPS = 4  # whose mean loss is where the run started
MEAN_WEIGHT = 0.02  # the least weight of a step in the running means
OUTLIER = 10.0  # a value above this many times its running mean

UNPROVEN_RATE = 1e-3  # the highest while no loss has been won. An unmarked new head makes the gradient look small
PROGRESS = 5.0  # the weight of the loss's fall from its peak, beside the peak itself
MEMORY = 400  # steps, of the sum of squares. From then on the average alone takes out the noise
SHORTEST_EPOCH = 32  # steps
MOST_NOISE = 0.3  # the κ above which c falls
STEERING = 0.1  # the most that log c moves in a step
NOISE_WEIGHT = 0.1  # of a step in κ
MOST_AIM, UNAVERAGED_AIM = 5.0, 1.0  # times the loss; the second is for a run with no average

BODY_LENGTH = 0.08  # of a step beside a head, as a 2-norm
HEAD_SHARE = 0.3  # of the loss
MANY_CLASSES = 64

AVERAGE_POWER = 8
MOST_MOMENTUM = 0.95


@dataclass(frozen=True)
class Sums:
    """One gradient g, before clipping, summed over all trained weights on all processes."""

    # ‖g‖₁ and ‖g‖₂ of each rate group that has a gradient. In the first, each tensor is weighted by its rate scale.
    norms: Mapping[str, tuple[float, float]]
    l2: float  # ‖g‖₂ of them all
    slope: float  # ⟨g, w − w̄⟩


@dataclass(frozen=True)
class GroupRate:
    value: float = FIRST_RATE  # η₀ of the latest step
    wanted: float = 0.0  # by the group's policy
    l1: float = 0.0  # G, the running root mean square of ‖g‖₁
    l2: float = 0.0  # N, that of ‖g‖₂
    squares: float = 0.0  # Q, the sum of ‖g‖₁²
    last: float = 0.0  # the latest ‖g‖₁


@dataclass(frozen=True)
class Rate:
    groups: Mapping[str, GroupRate] = field(default_factory=dict)
    count: int = 0  # of the steps in the running means
    loss: float = 0.0  # the running mean of the training loss
    # Λ, the loss on rows that the model has not seen. After the first epoch the training loss understates it, and can
    # near 0 while there is much left to learn. A rate that followed it there would stall.
    unseen: float = 0.0
    peak: float = 0.0  # Λ₀, the highest running mean since the first steps
    noise: float = 0.0  # κ, the running mean of ⟨g, w − w̄⟩/Λ
    steering: float = 1.0  # c, a factor on the rate
    epochs: int = 0  # whole ones so far
    classes: int = 0  # the outputs of the layer in the head's rate group, if known


def _repeats(rate: Rate, options: Options) -> int:
    """How often the rows have been seen before. Very short epochs count together, so that a few rows can be learnt."""
    return min(rate.epochs, rate.count // SHORTEST_EPOCH) if options.brake else 0


def _by_progress(rate: Rate, group: GroupRate, options: Options) -> float:
    """AdaGrad's rate, with the loss that has been won standing in for the distance to go."""
    root = scalar.sqrt(group.squares)
    unproven = UNPROVEN_RATE / MEMBERS[options.member].rate_scale  # it bounds the rate that is applied
    adagrad = min(rate.peak / root, unproven) + PROGRESS * (rate.peak - rate.unseen) / root
    limit = (MOST_AIM if options.average else UNAVERAGED_AIM) * rate.unseen / group.l1
    brake = 1 + (_repeats(rate, options) * rate.unseen / rate.peak) ** 2
    return min(rate.steering * adagrad, limit) / brake / len(rate.groups)


def _of_head(rate: Rate, group: GroupRate, options: Options) -> float:
    """With few classes every batch moves every row of the output layer, so a step of one size does much more."""
    share = HEAD_SHARE * math.sqrt(min(rate.classes or MANY_CLASSES, MANY_CLASSES) / MANY_CLASSES)
    return _never_rising(rate, group, share * rate.loss / group.l1)


def _beside_head(rate: Rate, group: GroupRate, options: Options) -> float:
    """A step of a set length. A growing head multiplies the body's gradient, so that gradient's size says little."""
    return _never_rising(rate, group, BODY_LENGTH * group.l2 / group.l1)


def _never_rising(rate: Rate, group: GroupRate, wanted: float) -> float:
    """A classifier's gradient shrinks once it has learnt the common classes. Longer steps would lose the rare ones."""
    return min(wanted, group.wanted) if rate.count > FIRST_STEPS and group.wanted > 0 else wanted


def is_classifier(rate: Rate) -> bool:
    return HEAD in rate.groups and len(rate.groups) > 1


def _policy(rate: Rate, name: str) -> Callable[[Rate, GroupRate, Options], float]:
    if not is_classifier(rate):
        return _by_progress
    return _of_head if name == HEAD else _beside_head


def plan(rate: Rate, options: Options) -> Rate:
    """η₀ of each group for the next step, from the steps before it. So a GPU need not wait for the host."""
    groups = {}
    for name, group in rate.groups.items():
        wanted = _policy(rate, name)(rate, group, options) if min(rate.peak, group.l1, group.squares) > 0 else 0.0
        groups[name] = replace(group, wanted=wanted, value=min(wanted, GROWTH * max(group.value, FIRST_RATE)))
    return replace(rate, groups=groups)


def learn(rate: Rate, loss: float, sums: Sums, options: Options) -> Rate:
    """Take a step's loss and gradient into the running means. An outlier is cut down here, and never in the update."""
    if not rate.loss > 0 or (rate.count == 1 and rate.loss > OUTLIER * loss):  # the first may be the outlier
        rate = afresh(rate)
    count = rate.count + 1
    weight = max(2 / (count + 1), MEAN_WEIGHT)
    mean = rate.loss + weight * (min(loss, OUTLIER * rate.peak) - rate.loss) if rate.count else loss
    kept = 1 - 1 / MEMORY if options.average else 1.0  # without an average, only ever shorter steps take out the noise
    heard = {
        name: _with_gradient(rate.groups.get(name, GroupRate()), *norms, weight, kept)
        for name, norms in sums.norms.items()
    }
    unseen = max(mean, rate.unseen) if _repeats(rate, options) else mean
    peak = mean if count <= FIRST_STEPS else max(mean, rate.peak)
    rate = replace(rate, groups={**rate.groups, **heard}, count=count, loss=mean, unseen=unseen, peak=peak)
    return _steer(rate, sums.slope / unseen) if options.steer and unseen > 0 else rate


def _steer(rate: Rate, slope: float) -> Rate:
    """c falls while the weights stray so far from their average that this causes much of the loss."""
    noise = rate.noise + NOISE_WEIGHT * (max(-2, min(slope, 2)) - rate.noise)  # a quadratic's slope is at most 2
    # At a minimum κ is 0 too, and longer steps would only leave it.
    at_minimum = all(OUTLIER * group.last < group.l1 for group in rate.groups.values())
    turn = STEERING * max(-1, min(1 - noise / MOST_NOISE, 0 if at_minimum else 1))
    return replace(rate, noise=noise, steering=min(rate.steering * scalar.exp(turn), 1.0))


def _with_gradient(group: GroupRate, l1: float, l2: float, weight: float, kept: float) -> GroupRate:
    usual = max(group.l1, group.last)  # two in a row are no outlier
    cut = OUTLIER * usual / l1 if 0 < OUTLIER * usual < l1 else 1.0

    def mean(old: float, new: float) -> float:
        return scalar.sqrt((1 - weight) * old**2 + weight * (cut * new) ** 2) if old > 0 else new

    squares = kept * group.squares + (cut * l1) ** 2
    return replace(group, l1=mean(group.l1, l1), l2=mean(group.l2, l2), squares=squares, last=l1)


def afresh(rate: Rate) -> Rate:
    """With running means that the next step will begin again."""
    return replace(rate, groups={name: GroupRate(group.value) for name, group in rate.groups.items()}, count=0)


def momentum(rate: Rate) -> float:
    """μ, for a direction that has none of its own. It grows as the loss falls, but would make a classifier overfit."""
    return 0.0 if is_classifier(rate) or not rate.peak > 0 else min(1 - rate.unseen / rate.peak, MOST_MOMENTUM)


def average_weight(step: int) -> float:
    """The share of the way from w̄ to w that the average moves after step number `step`, counted from 1."""
    return (AVERAGE_POWER + 1) / (step + AVERAGE_POWER)
