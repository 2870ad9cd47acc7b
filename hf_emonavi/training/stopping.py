"""Which of two evaluations is the better, and when more training is not worth its time. Only numbers, no model."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from hf_emonavi.training.scores import Ratio, Scores

CLEARLY = 0.75  # Of the 95% margin, so 1.5 standard errors. One row alone, however far it moves, makes exactly 1.
PATIENCE = 1.5  # The gain is counted since the run was this many times shorter.
LOSS_GAIN, MEASURE_GAIN = 0.005, 0.02  # The least that is worth going on for, as a share of each.
DOUBT_GAIN = 0.06  # The same for the doubt, in standard deviations of one answer's being right.
MEMORISED = 0.2  # A loss on training rows, as a share of the held-out one.
USUAL_EPOCHS = 3  # Before these, no run is taken to have memorised its rows, or to have failed.
FALLEN = 0.98  # Of the loss at the start.
SLOW_START = 64  # The steps that a run gets to begin to learn.
EARLIEST = (12, 500)  # No run stops within its first epoch, or the nearest number of steps in this range.


class Point(NamedTuple):
    """An evaluation in a run's history. `doubt` is None unless there is a measure."""

    step: int
    loss: float
    doubt: float | None
    measure: float | None

    @classmethod
    def of(cls, step: int, scores: Scores) -> "Point":
        if scores.measure is None:
            return cls(step, scores.loss.mean, None, None)
        return cls(step, scores.loss.mean, doubt(scores.loss), scores.measure.mean)


def doubt(loss: Ratio) -> float:
    """One minus the probability of the right answer, per unit and averaged over the rows.

    It follows the share of wrong answers with much less noise. The loss does not: it rises as soon as a model grows
    sure of a few wrong answers, while the right ones are still increasing.
    """
    return fmean(1 - math.exp(-total / count) for total, count in zip(loss.sums, loss.counts, strict=True) if count)


def _clear_change(new: Ratio, old: Ratio) -> float:
    """0 if it may be noise."""
    change, margin = new.change_from(old)
    return change if abs(change) > CLEARLY * (margin or 0) else 0.0


def is_better(new: Scores, best: Scores) -> bool:
    """The measure decides where it differs clearly, and the doubt where it does not. With no measure, the loss does."""
    if not (new.measure and best.measure):
        return new.loss.mean < best.loss.mean or math.isnan(best.loss.mean)
    change = _clear_change(new.measure, best.measure)
    return change > 0 if change else doubt(new.loss) < doubt(best.loss)


def is_clearly_worse(new: Scores, best: Scores) -> bool:
    if new.measure and best.measure:
        return _clear_change(new.measure, best.measure) < 0
    return _clear_change(new.loss, best.loss) > 0 or math.isnan(new.loss.mean)


def reason_to_stop(
    history: Sequence[Point], epoch_steps: int, training_loss: Callable[[], float], trivial: float = -math.inf
) -> str | None:
    """Gains shrink as a run goes on, so it stops when its last third has gained little.

    `trivial` is the measure of the answer that needs no model.
    """
    now, trained = history[-1], [point for point in history if point.step]
    earlier = [point for point in trained if point.step * PATIENCE <= now.step]
    has_fallen = min(point.loss for point in history) < FALLEN * history[0].loss
    earliest = min(max(epoch_steps, EARLIEST[0]), EARLIEST[1])
    if not earlier or now.step < (earliest if has_fallen else max(earliest, SLOW_START)):
        return None
    if now.measure is None:
        return _loss_has_settled(earlier, trained)
    repeated = now.step >= USUAL_EPOCHS * epoch_steps
    # A measure on few rows goes on finding gains by chance.
    if repeated and training_loss() < MEMORISED * now.loss:
        return "the model has learnt its training rows by heart"
    # A model first learns the commonest answer, and may rest there before it finds the rare ones.
    resting = all(point.measure is None or point.measure <= trivial + 1e-9 for point in trained)
    if (resting and not repeated) or _answers_improve(earlier, trained, resting):
        return None
    return f"the held-out answers have hardly improved since step {earlier[-1].step}"


def _loss_has_settled(earlier: Sequence[Point], trained: Sequence[Point]) -> str | None:
    now, (then, best) = trained[-1].loss, (min(point.loss for point in part) for part in (earlier, trained))
    if then - best >= LOSS_GAIN * best:
        return None
    if now > (1 + LOSS_GAIN) * best:
        return f"the held-out loss has risen from {best:.4g} to {now:.4g}"
    return f"the held-out loss has improved by under {LOSS_GAIN:.1%} since step {earlier[-1].step}"


def _answers_improve(earlier: Sequence[Point], trained: Sequence[Point], resting: bool) -> bool:
    measured = [[point for point in part if point.measure is not None] for part in (earlier, trained)]
    if not measured[0]:
        return True
    then, best = (max(point.measure or 0 for point in part) for part in measured)
    doubted, least = (min(point.doubt or 0 for point in part) for part in measured)
    worthwhile = LOSS_GAIN * least if resting else DOUBT_GAIN * math.sqrt(least * (1 - least))
    expected = min(doubted - least, least)  # It cannot fall by more than is left.
    return best - then > MEASURE_GAIN * abs(best) or expected > worthwhile
