"""All of the optimizer's scalar memory as one immutable record, and its passage from step to step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from hf_emonavi.control import rate, signal, stop
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Rate, Sums
from hf_emonavi.control.signal import Signal
from hf_emonavi.control.stop import Stop

BAD_LOSS = "the loss was not finite"
BAD_GRADIENT = "the gradient was not finite, or overflowed in fp16"
NO_TOKEN = "the loss was not finite and had no gradient, as in a batch with no supervised token"
ZERO_LOSS = "the loss and its gradient were exactly 0, as in a perfect fit or a batch with no supervised token"

EXCITED = 0.1  # the |σ| above which the shadow acts
STALLED_GAIN = 0.01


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
    passes: int = 0
    signed: bool = False  # the loss has no floor at 0, so neither the rate nor the gain can be read from it
    sigma: float = 0.0  # as the last step used it
    gain: float = 1.0
    stalled: int = 0  # steps in a row with next to no gain
    signal: Signal = field(default_factory=Signal)
    rate: Rate = field(default_factory=Rate)
    stop: Stop = field(default_factory=Stop)
    shadow: Shadow = field(default_factory=Shadow)
    skips: Skips = field(default_factory=Skips)


def flaw(control: Control, loss: float | None, sums: Sums, options: Options) -> str | None:
    """Why this step must be left out, if it must."""
    if loss is not None and not math.isfinite(loss):
        return NO_TOKEN if sums.l1 == 0 else BAD_LOSS
    if not all(map(math.isfinite, (sums.l1, sums.l2, sums.slope))):
        return BAD_GRADIENT
    if loss == 0 and sums.l1 == 0 and not (control.signed or options.signed_loss):
        return ZERO_LOSS
    return None


def skip(control: Control, reason: str) -> Control:
    return replace(control, skips=Skips(control.skips.total + 1, control.skips.in_a_row + 1, reason))


def advance(control: Control, loss: float | None, sums: Sums, automatic: bool, options: Options) -> Control:
    """The record after a step that has no flaw. A step with no loss has σ = 0 and leaves the signal alone."""
    control = replace(control, steps=control.steps + 1, sigma=0.0, gain=1.0, skips=Skips(control.skips.total))
    if loss is None:
        return control
    after = signal.advance(control.signal, loss, options)
    needs_floor = automatic or options.signal == "scale_free"
    if control.signed or options.signed_loss or (loss < 0 and needs_floor):
        return replace(control, signed=True, signal=after)
    gain = signal.gain(after.sigma, options)
    paper_stop = options.stop_rule == "paper"
    return replace(
        control,
        sigma=after.sigma,
        gain=gain,
        stalled=control.stalled + 1 if gain < STALLED_GAIN else 0,
        signal=after,
        rate=rate.advance(control.rate, control.signal, after, loss, sums, control.passes, options),
        stop=stop.after_sigma(control.stop, after.sigma) if paper_stop else stop.after_loss(control.stop, loss),
        shadow=_age(control.shadow, after.sigma, options),
    )


def ahead(control: Control) -> tuple[Control, Control]:
    """What the next step will go by, before its gain and trust: for a loss with a floor, and for one without."""
    control = replace(control, steps=control.steps + 1, sigma=0.0, gain=1.0)
    return replace(control, rate=rate.plan(control.rate, control.signal.count + 1)), replace(control, signed=True)


def steer(control: Control, slope: float, options: Options) -> Control:
    """The end of a step that had a loss. No update needs its own slope, so that can be summed as the weights move."""
    if control.signed or not math.isfinite(slope):
        return control
    return replace(control, rate=rate.steer(control.rate, control.signal.count, slope, options))


def _age(shadow: Shadow, sigma: float, options: Options) -> Shadow:
    calm = 0 if abs(sigma) > EXCITED else shadow.calm + 1
    return Shadow(shadow.generation + (calm == options.shadow_max_age), calm)


def automatic_rate(control: Control, head: bool, options: Options, pace: float = 1.0) -> float:
    if control.signed:
        return options.fallback_lr
    found = control.rate.head_value if head and options.head_rate else control.rate.value
    return MEMBERS[options.member].rate_scale * pace * found


def trust(control: Control) -> float:
    """The weight of this step's gradient, after clipping."""
    return 1.0 if control.signed else control.rate.trust


def average_weight(control: Control) -> float:
    """The cause of a distrusted loss may be the weights and not the batch, so the average keeps away from them."""
    return trust(control) * rate.average_weight(control.rate, control.steps)


def clip_divisor(norm: float, options: Options) -> float:
    """What the gradient is divided by, as in `torch.nn.utils.clip_grad_norm_`."""
    return 1.0 if options.max_grad_norm is None else max(1.0, (norm + 1e-6) / options.max_grad_norm)
