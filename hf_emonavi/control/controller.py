"""All of the optimizer's scalar memory as one immutable record, and its passage from step to step.

A step is `decide`, which sets its scalars, then the update, then `learn`. If it has a `skip_reason`, it is `skip`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from hf_emonavi.control import rate, signal, stop
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import USUAL_CLIP, Options
from hf_emonavi.control.rate import GroupRate, Rate, Sums
from hf_emonavi.control.signal import Signal
from hf_emonavi.control.stop import Stop

BAD_LOSS = "the loss was not finite"
BAD_GRADIENT = "the gradient was not finite, or overflowed in fp16"
NO_TOKEN = "the loss was not finite and had no gradient, as in a batch with no supervised token"
ZERO_LOSS = "the loss and its gradient were exactly 0, as in a perfect fit or a batch with no supervised token"

EXCITED = 0.1  # the |σ| above which the shadow acts
STALLED_GAIN = 0.01
SIGNED_AFTER = 8  # steps, before which a negative loss has not fallen from a clear start


@dataclass(frozen=True)
class Shadow:
    generation: int = 0  # a tensor's shadow from an earlier generation counts as discarded
    calm: int = 0


@dataclass(frozen=True)
class Skips:
    total: int = 0
    in_a_row: int = 0
    reason: str | None = None


@dataclass(frozen=True)
class Control:
    steps: int = 0
    task_began: int = 0  # the step after which the average counts its own
    signed: bool = False  # the loss has no floor at 0, so neither the rate nor the gain can be read from it
    sigma: float = 0.0  # as the last step used it
    gain: float = 1.0
    stalled: int = 0  # steps in a row with next to no gain
    signal: Signal = field(default_factory=Signal)
    rate: Rate = field(default_factory=Rate)
    stop: Stop = field(default_factory=Stop)
    shadow: Shadow = field(default_factory=Shadow)
    skips: Skips = field(default_factory=Skips)


def skip_reason(control: Control, loss: float | None, sums: Sums, options: Options) -> str | None:
    """Why this step must be left out, if it must."""
    if loss is not None and not math.isfinite(loss):
        return NO_TOKEN if sums.l2 == 0 else BAD_LOSS
    if not all(map(math.isfinite, (*(l1 for l1, _ in sums.norms.values()), sums.l2, sums.slope))):
        return BAD_GRADIENT
    if loss == 0 and sums.l2 == 0 and not (control.signed or options.signed_loss):
        return ZERO_LOSS
    return None


def skip(control: Control, reason: str) -> Control:
    return replace(control, skips=Skips(control.skips.total + 1, control.skips.in_a_row + 1, reason))


def needs_own_loss(options: Options) -> bool:
    """The paper's gain answers the loss of the very step that it scales."""
    return options.signal != "scale_free"


def decide(control: Control, options: Options, loss: float | None = None, has_loss: bool = True) -> Control:
    """The record with the next step's scalars. They come from earlier steps, and from `loss` if `needs_own_loss`.

    A step with no loss has σ = 0.
    """
    control = replace(control, steps=control.steps + 1, sigma=0.0, gain=1.0, skips=Skips(control.skips.total))
    if not has_loss or control.signed or options.signed_loss:
        planned = rate.plan(control.rate, options) if _goes_by_peak(control) else control.rate
        return replace(control, signed=control.signed or options.signed_loss, rate=planned)
    heard = signal.advance(control.signal, loss, options) if loss is not None and needs_own_loss(options) else None
    sigma = (heard or control.signal).sigma
    gain = signal.gain(sigma, options)
    return replace(
        control,
        sigma=sigma,
        gain=gain,
        stalled=control.stalled + 1 if gain < STALLED_GAIN else 0,
        rate=rate.plan(control.rate, options),
        shadow=_age(control.shadow, sigma, options),
    )


def learn(control: Control, loss: float, sums: Sums, automatic: bool, options: Options) -> Control:
    """The record after the update. `control` is what `decide` gave for it."""
    heard = signal.advance(control.signal, loss, options)
    if control.signed or (loss < 0 and (automatic or options.signal == "scale_free")):
        return replace(control, signed=True, signal=heard, rate=_learn_signed(control, sums, options))
    if heard.raised >= signal.PATIENCE:  # a lasting rise is a new task: the means begin afresh, and the average follows
        control = replace(control, rate=rate.afresh(control.rate), task_began=control.steps - signal.PATIENCE)
    found = control.rate if heard.in_burst else rate.learn(control.rate, loss, sums, options)
    paper_stop = options.stop_rule == "paper"
    return replace(
        control,
        signal=heard,
        rate=found,
        stop=stop.after_sigma(control.stop, heard.sigma) if paper_stop else stop.after_loss(control.stop, loss),
    )


def _goes_by_peak(control: Control) -> bool:
    """Whether a loss has fallen through 0 from a clear start. Half of that start then stands in for the loss."""
    return control.signed and control.rate.peak > 0


def _learn_signed(control: Control, sums: Sums, options: Options) -> Rate:
    if not control.signed and control.signal.count < SIGNED_AFTER:  # a policy gradient's loss, hovering around 0
        return Rate(classes=control.rate.classes)
    return rate.learn(control.rate, control.rate.peak / 2, sums, options) if control.rate.peak > 0 else control.rate


def after_held_out(control: Control, loss: float) -> Control:
    patience = stop.HEAD_PATIENCE if rate.is_classifier(control.rate) else stop.PATIENCE
    return replace(control, stop=stop.after_held_out(control.stop, control.steps, loss, patience))


def has_fallback_rate(control: Control) -> bool:
    return control.signed and not _goes_by_peak(control)


def restarted(control: Control) -> Control:
    """For a new stage."""
    return Control(rate=Rate(classes=control.rate.classes))


def _age(shadow: Shadow, sigma: float, options: Options) -> Shadow:
    calm = 0 if abs(sigma) > EXCITED else shadow.calm + 1
    return Shadow(shadow.generation + (calm == options.shadow_max_age), calm)


def automatic_rate(control: Control, group: str, options: Options, scale: float = 1.0) -> float:
    """η₀ of a rate group, for a tensor with this rate scale."""
    if has_fallback_rate(control):
        return options.fallback_lr
    return MEMBERS[options.member].rate_scale * scale * control.rate.groups.get(group, GroupRate()).value


def average_weight(control: Control) -> float:
    """The average waits out a burst, whose first steps were taken in full."""
    return 0.0 if control.signal.in_burst else rate.average_weight(control.steps - control.task_began)


def momentum_share(control: Control) -> float:
    """The share of w − w̄ that is added to w after a step whose direction has no momentum of its own."""
    if not (momentum := rate.momentum(control.rate)):
        return 0.0
    if control.signal.raised == 2:  # a burst, whose first steps were taken in full and must not be carried on
        return -1.0
    return momentum * average_weight(control) * control.gain


def clip_limit(control: Control, options: Options) -> float:
    """The longest that the next gradient may be."""
    if options.max_grad_norm != "auto":
        return options.max_grad_norm or math.inf
    if options.lr is not None or not rate.is_classifier(control.rate):
        return USUAL_CLIP
    # A rare class has the longest gradients, so to cut those is to weigh it down. Only outliers are cut.
    return max(USUAL_CLIP, rate.OUTLIER * math.hypot(*(group.l2 for group in control.rate.groups.values())))
