"""One update of one block: its direction, its scalars, and the formula that puts them together."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from hf_emonavi.control import controller, scalar
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.optim import directions, rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.directions import Adam, Direction, Matrix, Sign, Stacks, times, toward
from hf_emonavi.optim.groups import Group, rate_group


def base_rate(group: Group, control: Control, options: Options, scale: float = 1.0) -> float:
    """η₀ for a group. With the automatic rate its `lr` is a multiplier, 1 unless a scheduler changes it."""
    if not group["automatic"]:
        return group["lr"]
    return group["lr"] * controller.automatic_rate(control, rate_group(group, options), options, scale)


def direction_of(block: Block, emotion: float, options: Options) -> Direction:
    given = options, block.part.group["betas"], block.part.group["eps"]
    return Matrix(*given) if block.part.rank_axes else directions.of_member(*given, emotion, block.matrix)


@dataclass(frozen=True)
class Move:
    direction: Direction
    rate: float  # η₀
    gain: float  # k
    keep: float  # 1 − η₀λ
    # Of the gradient, to unscale and clip it. If the host has not waited for it, one not finite vetoes the step.
    divisor: float | Tensor
    average_weight: float
    momentum: float  # the share of w − w̄ that is added to w after the step
    step: int  # for the rounding of 16-bit tensors
    count: int  # of the direction's steps, with this one

    @classmethod
    def of(cls, block: Block, control: Control, divisor: float | Tensor, options: Options) -> Move:
        """For the step that `control` was decided for."""
        group, direction = block.part.group, direction_of(block, abs(control.sigma), options)
        base = base_rate(group, control, options, block.part.scale)
        bare = isinstance(direction, Adam) and direction.betas[0] == 0 and group["automatic"] and options.average
        narrow = rounding.is_narrow(block.weights[0])  # momentum would multiply their rounding errors too
        decoupled = options.decoupled_weight_decay and isinstance(direction, Sign)
        first_rate = options.lr if decoupled and options.lr else 1.0
        return cls(
            direction=direction,
            rate=base,
            gain=control.gain,
            keep=1 - base * group["weight_decay"] / first_rate,
            divisor=divisor,
            average_weight=controller.average_weight(control),
            momentum=controller.momentum_share(control) if bare and base and not narrow else 0.0,
            step=control.steps,
            count=int(block.states[0].get(direction.counter or "", 0)) + 1,
        )

    @functools.cached_property
    def taken(self) -> Tensor | None:
        """Whether the step is sound, where only the device knows."""
        return self.divisor < math.inf if isinstance(self.divisor, Tensor) and not self.divisor.is_cpu else None

    @property
    def buffers(self) -> tuple[str, ...]:
        """Those that a backend advances, as far as a tensor has them."""
        if isinstance(self.direction, Adam):  # a first moment outlives a β₁ that has been set to 0
            return self.direction.moments
        return () if isinstance(self.direction, Matrix) else self.direction.buffers

    def totals(self, held: Stacks, rows: int) -> Stacks:
        return self.direction.totals(times(held["grad"], 1 / self.divisor), held, rows)

    def update(self, held: Stacks, whole: Stacks | None = None) -> Stacks:
        """The stacks that change. For a piece of a tensor, `whole` is the sum of all its pieces' `totals`."""
        g = times(held["grad"], 1 / self.divisor)
        u, new = self.direction.step(g, held, whole or self.direction.totals(g, held, g.shape[1]), self.count)
        w, length = times(held["weight"], self.keep), self.rate * self.gain
        new["weight"] = w - u * length if isinstance(length, Tensor) else w.sub(u, alpha=length)
        if "average" in held:
            new["average"] = toward(held["average"], new["weight"], self.average_weight)
        if self.momentum:
            new["weight"] = toward(new["weight"], new["average"], -self.momentum)
        return new if self.taken is None else {key: value.where(self.taken, held[key]) for key, value in new.items()}

    def folded(self) -> tuple[float, float]:
        """The `lr` and `eps` with which lr·m/(√v + eps) includes the gain and both of Adam's corrections."""
        first, second = (self.direction.correction(beta, self.count) for beta in self.direction.betas)
        return self.rate * self.gain * scalar.sqrt(second) / first, self.direction.eps * scalar.sqrt(second)

    def for_kernels(self) -> tuple[float, ...]:
        """Worked out in float64, since 1 − β loses most of its digits in float32.

        A kernel reads an absent buffer as 1. So with both betas at 1, it steps by the first moment as it is given.
        """
        given = isinstance(self.direction, Matrix)
        beta1, beta2 = (1, 1) if given else self.direction.betas
        lr, eps = (self.rate * self.gain, 0) if given else self.folded()
        moments = beta1, 1 - beta1, beta2, 1 - beta2
        return tuple(
            map(float, (*moments, eps, self.keep, lr, self.average_weight, self.momentum, self.direction.least))
        )


def slope(held: Stacks) -> Tensor:
    """⟨g, w − w̄⟩, before the update."""
    g = held["grad"].flatten()
    return g.dot((held["weight"] - held["average"]).flatten()) if "average" in held else g.new_zeros(())
