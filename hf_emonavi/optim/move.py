"""The scalars of one update, for one group."""

from __future__ import annotations

from dataclasses import dataclass

from hf_emonavi.control import controller, scalar
from hf_emonavi.control.controller import Control
from hf_emonavi.control.members import MEMBERS, Plan, Situation
from hf_emonavi.control.options import Options
from hf_emonavi.optim.groups import Group, rank_axis, rate_group


def base_rate(group: Group, control: Control, options: Options) -> float:
    """η₀ for a group. With the automatic rate its `lr` is a multiplier, 1 unless a scheduler changes it."""
    if not group["automatic"]:
        return group["lr"]
    return group["lr"] * controller.automatic_rate(
        control, rate_group(group, options), options, group.get("scale", 1.0)
    )


@dataclass(frozen=True)
class Move:
    plan: Plan
    options: Options
    rate: float  # η₀
    gain: float  # k
    eps: float
    weight_decay: float  # λ
    threshold: float  # τ³: the filter compares cube roots with τ
    divisor: float  # of the gradient, to unscale and clip it
    average_weight: float
    rank_axis: int | None
    step: int  # for the rounding of 16-bit tensors

    @classmethod
    def of(cls, group: Group, matrix: bool, control: Control, divisor: float, options: Options) -> Move:
        """For the step that `control` has just taken."""
        emotion = abs(control.sigma)
        plan = MEMBERS[options.member].plan(Situation(emotion, matrix, group["betas"], options.lynx_betas))
        axis = rank_axis(group, options)
        plan = plan if axis is None else Plan("matrix", plan.betas)
        first_rate = options.lr if plan.decoupled and options.decoupled_weight_decay and options.lr else 1.0
        return cls(
            plan=plan,
            options=options,
            rate=base_rate(group, control, options),
            gain=control.gain,
            eps=group["eps"],
            weight_decay=group["weight_decay"] / first_rate,
            threshold=(options.filter_threshold * (1 + emotion)) ** 3,
            divisor=divisor,
            average_weight=controller.average_weight(control),
            rank_axis=axis,
            step=control.steps,
        )

    def correction(self, beta: float, count: int) -> float:
        """What an average from 0 is to be divided by after `count` terms."""
        return 1 - beta**count if self.options.bias_correction else 1.0

    def folded(self, count: int) -> tuple[float, float]:
        """The `lr` and `eps` with which lr·m/(√v + eps) includes the gain and both of Adam's corrections."""
        root = scalar.sqrt(self.correction(self.plan.betas[1], count))
        return self.rate * self.gain * root / self.correction(self.plan.betas[0], count), self.eps * root

    def for_kernels(self, count: int) -> tuple[float, ...]:
        """Worked out in float64, since 1 − β loses most of its digits in float32."""
        adam = self.plan.direction == "adam"
        lr, eps = self.folded(count) if adam else (self.rate * self.gain, self.eps)
        (beta1, beta2), keep = self.plan.betas, 1 - self.rate * self.weight_decay
        return 1 / self.divisor, beta1, 1 - beta1, beta2, 1 - beta2, eps, keep, lr, self.average_weight
