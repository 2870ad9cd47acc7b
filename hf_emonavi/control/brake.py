"""The brake on memorising, read from the training loss alone.

Within a pass over the data no row has yet been seen in that pass, so a fall in the loss there is learning that carries
from row to row. What the loss falls between passes beyond that is memory of the rows themselves.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from hf_emonavi.control import scalar

ALLOWANCE = 0.04  # of memorising, in log loss, for a run that has learnt nothing
FIRST_LESSON = 0.6  # the share of the first pass's fall that counts as learnt; the rest is the opening plunge
FLOOR = 0.03
SMOOTHING = 0.3
RETAINED = 0.7  # the most that a batch's own loss keeps of what its step aimed at
SHORTEST_PASS = 4  # steps; fewer show no trend


@dataclass(frozen=True)
class Line:
    """A weighted least-squares line through the losses of one pass, by step."""

    count: int = 0
    step: float = 0.0  # the two means
    loss: float = 0.0
    step_variance: float = 0.0
    covariance: float = 0.0
    loss_variance: float = 0.0
    aim: float = 0.0  # the plain mean of the share of the loss that the steps aimed at

    def add(self, loss: float, aim: float, power: int) -> Line:
        """Steps weigh as their number to `power`."""
        count = self.count + 1
        weight = (power + 1) / (count + power)
        later, higher = count - self.step, loss - self.loss
        return Line(
            count,
            self.step + weight * later,
            self.loss + weight * higher,
            (1 - weight) * (self.step_variance + weight * later * later),
            (1 - weight) * (self.covariance + weight * later * higher),
            (1 - weight) * (self.loss_variance + weight * higher * higher),
            self.aim + (aim - self.aim) / count,
        )

    @property
    def _slope(self) -> float:
        return self.covariance / self.step_variance / self.loss if self.count > 2 and self.loss > 0 else 0.0

    @property
    def fall_to_middle(self) -> float:
        return -self._slope * (self.step - 0.5)

    @property
    def fall_from_middle(self) -> float:
        return -self._slope * (self.count + 0.5 - self.step)

    @property
    def scatter(self) -> float:
        """The standard deviation of one loss about the line, relative to the mean."""
        residual = max(self.loss_variance - self.covariance * self._slope * self.loss, 0.0)
        return scalar.sqrt(residual * self.count / (self.count - 2)) / self.loss


@dataclass(frozen=True)
class Brake:
    factor: float = 1.0  # f, on the rate and on the average's clock
    learnt: float = 0.0  # P and M, in log loss, up to the middle of the last whole pass
    memorised: float = 0.0
    passes: int = 0
    last: Line = field(default_factory=Line)
    current: Line = field(default_factory=Line)


def record(brake: Brake, loss: float, aim: float, passes: int, opening: float) -> Brake:
    """`aim` is the share of the loss that the latest step aimed at, and `opening` the loss at the start."""
    if passes != brake.passes:
        learnt, memorised = _accounts(brake) if brake.last.count else (_first_lesson(brake.current, opening), 0.0)
        brake = Brake(brake.factor, learnt, memorised, passes, brake.current)
    # The first pass opens with a plunge that no line fits, so its end counts most.
    return replace(brake, current=brake.current.add(loss, aim, power=0 if brake.last.count else 2))


def press(brake: Brake, lenience: float) -> Brake:
    """With the factor for the next step. `lenience` multiplies what may be memorised."""
    learnt, memorised = _accounts(brake)
    allowance = (ALLOWANCE + learnt * learnt) * lenience
    # Short steps go on helping for a pass or two after long ones have begun to memorise.
    wanted = max(1 - memorised / allowance, (1 + brake.passes) ** -2, FLOOR)
    return replace(brake, factor=brake.factor + SMOOTHING * (wanted - brake.factor))


def _first_lesson(first: Line, opening: float) -> float:
    return FIRST_LESSON * scalar.log(opening / first.loss) if opening > first.loss > 0 else 0.0


def _accounts(brake: Brake) -> tuple[float, float]:
    """P and M, with the drop from the last pass to this one shared out between them."""
    last, current = brake.last, brake.current
    if last.count < SHORTEST_PASS or min(last.loss, current.loss) <= 0:
        return brake.learnt, brake.memorised
    drop = scalar.log(last.loss / current.loss)
    if drop < 0:  # without this, noise would add up to memorising
        return brake.learnt, max(brake.memorised + drop, 0.0)
    within = last.fall_from_middle + current.fall_to_middle
    within = max(within, drop - RETAINED * last.aim)
    # Part of a pass has a noisy mean as well as a noisy slope.
    error = last.scatter * scalar.sqrt(3 / last.count + (4 if current.count < last.count else 3) / current.count)
    # Each account gets what is left after one standard error. A closed brake leaves little to learn from, or to doubt.
    learnt = brake.factor * min(max(within - error, 0.0), drop)
    memorised = min(max(drop - within - brake.factor * error, -brake.factor * drop), drop)
    return brake.learnt + learnt, max(brake.memorised + memorised, 0.0)
