"""The scalars of one update, for one block."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from hf_emonavi.control import controller, rate, scalar
from hf_emonavi.control.controller import Control
from hf_emonavi.control.members import MEMBERS, Plan, Situation
from hf_emonavi.control.options import Options
from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.groups import Group, rate_group


def base_rate(group: Group, control: Control, options: Options, scale: float = 1.0) -> float:
    """η₀ for a group. With the automatic rate its `lr` is a multiplier, 1 unless a scheduler changes it."""
    if not group["automatic"]:
        return group["lr"]
    return group["lr"] * controller.automatic_rate(control, rate_group(group, options), options, scale)


def plan_for(block: Block, emotion: float, options: Options) -> Plan:
    plan = MEMBERS[options.member].plan(Situation(emotion, block.matrix, block.part.group["betas"], options.lynx_betas))
    return Plan("matrix", plan.betas) if block.part.rank_axes else plan


@dataclass(frozen=True)
class Move:
    plan: Plan
    options: Options
    rate: float  # η₀
    gain: float  # k
    eps: float
    keep: float  # 1 − η₀λ
    threshold: float  # τ³: the filter compares cube roots with τ
    # Of the gradient, to unscale and clip it. If the host has not waited for it, one not finite vetoes the step.
    divisor: float | Tensor
    average_weight: float
    push: float  # the share of w − w̄ that is added to w after the step
    slope_weight: float  # in κ
    step: int  # for the rounding of 16-bit tensors
    buffers: tuple[str, ...]  # those that a backend advances
    counter: str | None  # the entry of the state that counts their steps
    count: int  # with this one

    @classmethod
    def of(cls, block: Block, control: Control, divisor: float | Tensor, options: Options) -> Move:
        """For the step that `control` was decided for."""
        emotion, group, state = abs(control.sigma), block.part.group, block.states[0]
        plan = plan_for(block, emotion, options)
        adam, first = plan.direction == "adam", plan.prefix + "exp_avg"
        used = {first: adam and (plan.betas[0] > 0 or first in state), first + "_sq": adam}
        used |= {f"{plan.prefix}max_exp_avg_sq": adam and options.amsgrad, "momentum": plan.blend is not None}
        used |= {"row": plan.factor, "column": plan.factor}
        counter = plan.prefix + "step" if adam or block.part.rank_axes else "factor_step" if plan.factor else None
        base = base_rate(group, control, options, block.part.scale)
        bare = adam and plan.betas[0] == 0 and group["automatic"] and options.average  # with no momentum of its own
        narrow = rounding.is_narrow(block.weights[0])  # momentum would multiply their rounding errors too
        first_rate = options.lr if plan.decoupled and options.decoupled_weight_decay and options.lr else 1.0
        return cls(
            plan=plan,
            options=options,
            rate=base,
            gain=control.gain,
            eps=group["eps"],
            keep=1 - base * group["weight_decay"] / first_rate,
            threshold=(options.filter_threshold * (1 + emotion)) ** 3,
            divisor=divisor,
            average_weight=controller.average_weight(control),
            push=controller.push(control) if bare and base and not narrow else 0.0,
            slope_weight=rate.slope_weight(control.rate) if bare else 1.0,
            step=control.steps,
            buffers=tuple(key for key in used if used[key]),
            counter=counter,
            count=int(state.get(counter or "", 0)) + 1,
        )

    @functools.cached_property
    def taken(self) -> Tensor | None:
        """Whether the step is sound, where only the device knows."""
        return self.divisor < math.inf if isinstance(self.divisor, Tensor) and not self.divisor.is_cpu else None

    def correction(self, beta: float) -> float:
        """What an average from 0 is to be divided by."""
        return 1 - beta**self.count if self.options.bias_correction else 1.0

    def folded(self) -> tuple[float, float]:
        """The `lr` and `eps` with which lr·m/(√v + eps) includes the gain and both of Adam's corrections."""
        root = scalar.sqrt(self.correction(self.plan.betas[1]))
        return self.rate * self.gain * root / self.correction(self.plan.betas[0]), self.eps * root

    def for_kernels(self) -> tuple[float, ...]:
        """Worked out in float64, since 1 − β loses most of its digits in float32.

        A kernel reads an absent buffer as 1. So with both betas at 1, it steps by the first moment as it is given.
        """
        given = self.plan.direction == "matrix"
        (beta1, beta2), (lr, eps) = ((1, 1), (self.rate * self.gain, 0)) if given else (self.plan.betas, self.folded())
        least = self.threshold if self.plan.filter else 0
        moments = beta1, 1 - beta1, beta2, 1 - beta2
        return tuple(map(float, (*moments, eps, self.keep, lr, self.average_weight, self.push, least)))
