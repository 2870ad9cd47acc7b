"""Carry a tangent through any update map, and judge what the state and the tangent do. Memory is constant in time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

SETTLED = 1e-3  # the way still to go, relative to the largest size seen
ROUNDING = 1e-12
NUDGE = 1e-2  # of θ, relative to it, for the derivative of the limit
AGREEMENT = 0.02
FEWEST_STEPS = 8

Tensors = dict[str, Tensor]
View = Callable[[Any], Mapping[str, Tensor | float]]


@dataclass(frozen=True)
class Answer:
    verdict: Literal["yes", "no", "undecided"]
    figure: float
    meaning: str  # of the figure

    def __str__(self) -> str:
        return self.verdict if math.isnan(self.figure) else f"{self.verdict} ({self.meaning}: {self.figure:.3g})"


@dataclass(frozen=True)
class Trace:
    """The three questions are separate: no two of them answer the third."""

    value: Tensors
    tangent: Tensors  # d value / dθ
    base_convergence: Answer  # Does the state settle?
    tangent_stability: Answer  # Does the tangent settle, or at least stay bounded?
    limit_compatibility: Answer  # Is the limit of the tangent the derivative of the limit of the state?
    growth_rate: float  # of perturbations, as the log of a factor per step: below 0 they die out


def _norm(tensors: Mapping[str, Tensor], minus: Mapping[str, Tensor] | None = None) -> float:
    parts = (tensor - minus.get(name, 0) if minus else tensor for name, tensor in tensors.items())
    return math.hypot(*(float(torch.linalg.vector_norm(part)) for part in parts))


@dataclass
class _Course:
    """A vector's way through the last three quarters of a run, which are of one length."""

    steps: int
    last: Tensors = field(default_factory=dict)
    lengths: list[float] = field(default_factory=lambda: [0.0] * 4)
    peaks: list[float] = field(default_factory=lambda: [0.0] * 4)

    def add(self, step: int, now: Tensors) -> None:
        quarter = max(3 - (self.steps - 1 - step) // max(self.steps // 4, 1), 0)
        size = _norm(now)
        self.lengths[quarter] += _norm(now, self.last) if step >= 0 else 0.0
        self.peaks[quarter] = max(self.peaks[quarter], size if math.isfinite(size) else math.inf)
        self.last = now

    def still_to_go(self) -> float:
        """The length of the rest of the way, if each quarter goes on shrinking as the last one did."""
        third, fourth = self.lengths[2:]
        if fourth <= ROUNDING * max(self.peaks) < math.inf:
            return 0.0
        return fourth * fourth / (third - fourth) if fourth < third else math.inf

    def settling(self) -> Answer:
        size, (third, fourth) = max(self.peaks), self.lengths[2:]
        left = self.still_to_go() / size if size else 0.0
        if self.steps >= FEWEST_STEPS and left <= SETTLED:
            return Answer("yes", left, "share of its size still to go")
        endless = size == math.inf or (
            self.steps >= FEWEST_STEPS and fourth >= 0.95 * third and fourth > SETTLED * size
        )
        return Answer(
            "no" if endless else "undecided",
            fourth / size if size else 0.0,
            "share of its size moved in the last quarter",
        )

    def stability(self) -> Answer:
        second, third, fourth = self.peaks[1:]
        ratio = fourth / third if 0 < third < math.inf else math.inf if fourth else 1.0
        verdict: Any = "undecided"
        if fourth == math.inf:
            verdict = "no"
        elif self.settling().verdict == "yes" or (self.steps >= FEWEST_STEPS and fourth <= 1.001 * max(second, third)):
            verdict = "yes"
        elif self.steps >= FEWEST_STEPS and ratio > 1.1 and fourth - third >= 0.9 * (third - second):
            verdict = "no"
        return Answer(verdict, ratio, "its peak in the last quarter over that in the one before")

    def growth_rate(self) -> float:
        """The changes in a tangent are themselves a perturbation that the map carries on."""
        above_rounding = [
            length for length, peak in zip(self.lengths, self.peaks, strict=True) if length > 1e3 * ROUNDING * peak
        ]
        if max(self.peaks) == math.inf:
            return math.inf
        if len(above_rounding) < 2:
            return -math.inf if self.steps >= FEWEST_STEPS else math.nan
        return math.log(above_rounding[-1] / above_rounding[-2]) / max(self.steps // 4, 1)


class _Apart(NamedTuple):
    value: Tensor
    tangent: Tensor | None


def _part(tensor: Tensor) -> _Apart:
    value, tangent = forward_ad.unpack_dual(tensor)
    return _Apart(value.detach(), None if tangent is None else tangent.detach())


def _join(apart: _Apart) -> Tensor:
    return apart.value if apart.tangent is None else forward_ad.make_dual(apart.value.detach(), apart.tangent)


def detached(tensor: Tensor) -> Tensor:
    """The tensor with its tangent, but without the graph that made them."""
    return _join(_part(tensor))


def _each(tree: Any, change: Callable[[Any], Any]) -> Any:
    """With every tensor changed, within dataclasses, dicts, tuples and lists."""
    if isinstance(tree, Tensor | _Apart):
        return change(tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **_each(vars(tree), change))
    if isinstance(tree, dict):
        return {key: _each(value, change) for key, value in tree.items()}
    return type(tree)(_each(item, change) for item in tree) if type(tree) in (tuple, list) else tree


def _split(seen: Mapping[str, Tensor | float]) -> tuple[Tensors, Tensors]:
    values, tangents = {}, {}
    for name, entry in seen.items():
        value, tangent = _part(entry if isinstance(entry, Tensor) else torch.tensor(entry, dtype=torch.float64))
        values[name], tangents[name] = value, torch.zeros_like(value) if tangent is None else tangent
    return values, tangents


def _whole(state: Any) -> Mapping[str, Tensor | float]:
    return state if isinstance(state, Mapping) else {"z": state}


def follow(
    update: Callable[[Any, Tensor, int], Any],
    start: Callable[[Tensor], Any],
    theta: float,
    steps: int,
    view: View = _whole,
    result: View | None = None,
) -> Trace:
    """Run z ← update(z, θ, step) from z = start(θ), and differentiate it by θ, a 0-dimensional float64 tensor.

    Args:
        update: Must not change its arguments, and must give the same result each time it is called with them.
            A state is a tensor, or any nest of dataclasses, dicts, tuples and lists.
        view: The numbers of a state, by name, for the three questions. By default a state is such a dict, or a tensor.
        result: The numbers to return, if not the same.

    Only if the state and its tangent both settle, two more runs find the limit at a slightly lower and higher θ.
    """
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, not {steps}.")

    def run(setting: float, slope: float | None) -> tuple[_Course, _Course, tuple[Tensors, Tensors]]:
        base, lifted = _Course(steps), _Course(steps)
        kept = (
            _Apart(
                torch.tensor(setting, dtype=torch.float64),
                None if slope is None else torch.tensor(slope, dtype=torch.float64),
            ),
            None,
        )
        for step in range(-1, steps):
            # A level for each step: within one, torch never frees a graph that tangents have passed through.
            with forward_ad.dual_level():
                dual, state = _each(kept, _join)
                state = start(dual) if step < 0 else update(state, dual, step)
                for course, now in zip((base, lifted), _split(view(state)), strict=True):
                    course.add(step, now)
                kept, returned = _each((dual, state), _part), _split((result or view)(state))
        return base, lifted, returned

    base, lifted, (value, tangent) = run(theta, 1.0)
    convergence, stability = base.settling(), lifted.stability()
    compatibility = Answer("undecided", math.nan, "")
    if convergence.verdict == "yes" and "no" in (stability.verdict, lifted.settling().verdict):
        compatibility = Answer("no", lifted.settling().figure, "the tangent has no limit; share of its size moved")
    elif convergence.verdict == lifted.settling().verdict == "yes":
        nudge = NUDGE * (abs(theta) or 1.0)
        compatibility = _compare(lifted, run(theta - nudge, None)[0], run(theta + nudge, None)[0], nudge)
    return Trace(value, tangent, convergence, stability, compatibility, lifted.growth_rate())


def _compare(lifted: _Course, below: _Course, above: _Course, nudge: float) -> Answer:
    slope = {name: (value - below.last[name]) / (2 * nudge) for name, value in above.last.items()}
    size = max(*lifted.peaks, _norm(slope))
    gap = _norm(slope, lifted.last) / size if size else 0.0
    # How far the neighbours may yet move makes their difference that much less sure.
    doubt = (below.still_to_go() + above.still_to_go()) / (2 * nudge * size) if size else 0.0
    verdict: Any = "yes" if gap + doubt <= AGREEMENT else "no" if gap - doubt > 2.5 * AGREEMENT else "undecided"
    return Answer(verdict, gap, "relative gap to the finite difference of the limits")
