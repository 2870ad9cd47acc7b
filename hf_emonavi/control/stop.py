"""The stop signal. It never alters an update, its state stays small, and once up it stays up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pvariance

MAX_BLOCKS = 32
OPENING_STEPS = 8  # their mean is the loss that the run started from
MIN_STEPS = 64  # no plateau is called, and no rise, on less
TRAINING_TOLERANCE = 0.02
HELD_OUT_TOLERANCE = 0.003
OVERFIT_TOLERANCE = 0.005
PATIENCE = 1.5  # the run's length over that at its best
HEAD_PATIENCE = 2.0  # a classifier's loss rests, or rises, before it finds a rare class
PAPER_WINDOW = 32


@dataclass(frozen=True)
class Stop:
    reason: str | None = None
    diverging: bool = False
    count: int = 0
    opening: float = 0.0
    # The whole run as at most MAX_BLOCKS blocks of `length` steps: (sum of losses, sum of their squares).
    length: int = 4
    blocks: Sequence[Sequence[float]] = ()
    # (step, loss) of evaluations that set a new low: the first, and up to two dozen that cover the time of waiting.
    records: Sequence[Sequence[float]] = ()
    evaluated_at: int = -1
    rises: int = 0  # evaluations in a row that were clearly worse than the best
    sigmas: Sequence[float] = ()  # the paper's window


def after_sigma(stop: Stop, sigma: float) -> Stop:
    """The published test: σ has been small and steady for 32 steps."""
    sigmas = (*stop.sigmas, sigma)[-PAPER_WINDOW:]
    flat = len(sigmas) == PAPER_WINDOW and fmean(map(abs, sigmas)) < 0.05 and pvariance(sigmas) < 0.005
    reason = f"the emotional scalar stayed near 0 for {PAPER_WINDOW} steps" if flat else None
    return replace(stop, sigmas=sigmas, reason=stop.reason or reason)


def after_loss(stop: Stop, loss: float) -> Stop:
    """Take in one training loss, and judge the curve whenever a block is complete."""
    count, length = stop.count + 1, stop.length
    opening = stop.opening + (loss - stop.opening) / count if count <= OPENING_STEPS else stop.opening
    *blocks, (total, squares) = stop.blocks if stop.count % length else (*stop.blocks, (0.0, 0.0))
    blocks.append((total + loss, squares + loss * loss))
    if count == MAX_BLOCKS * length:
        blocks = [(a[0] + b[0], a[1] + b[1]) for a, b in zip(blocks[::2], blocks[1::2], strict=True)]
        length *= 2
    stop = replace(stop, count=count, opening=opening, length=length, blocks=tuple(blocks))
    return _judge_training(stop) if count % length == 0 and count >= MIN_STEPS else stop


def _judge_training(stop: Stop) -> Stop:
    quarter = len(stop.blocks) // 4
    third, third_error = _mean_and_error(stop.blocks[-2 * quarter : -quarter], stop.length)
    fourth, fourth_error = _mean_and_error(stop.blocks[-quarter:], stop.length)
    progress, doubt = third - fourth, 2 * math.hypot(third_error, fourth_error)
    # A steady fall, however slow, makes a quarter of its way in each quarter; a slow start has hardly fallen at all.
    has_fallen = stop.opening - fourth > 6 * (progress + doubt / 2) and _training_has_fallen(stop)
    flat = abs(progress) + doubt < TRAINING_TOLERANCE * fourth
    if has_fallen and flat and not stop.records and not stop.reason:
        reason = f"the training loss settled at {fourth:.4g}: it moved by under 2% in the last quarter of the run"
        return replace(stop, reason=reason, diverging=False)
    return replace(stop, diverging=fourth - doubt > 1.1 * stop.opening and progress < -doubt)


def _mean_and_error(blocks: Sequence[Sequence[float]], length: int) -> tuple[float, float]:
    count = len(blocks) * length
    mean, mean_square = (sum(column) / count for column in zip(*blocks, strict=True))
    return mean, math.sqrt(max(mean_square - mean * mean, 0.0) / count)


def after_held_out(stop: Stop, step: int, loss: float, patience: float = PATIENCE) -> Stop:
    """Take in the held-out loss at `step`. From then on it alone decides, as it is far less noisy."""
    if stop.reason or step <= stop.evaluated_at or not math.isfinite(loss):
        return stop
    records = list(stop.records)
    if not records or loss < records[-1][1]:
        if len(records) > 2 and records[-1][0] < 1.04 * records[-2][0]:
            records.pop()
        records.append((step, loss))
    while len(records) > 2 and records[2][0] <= step / patience:
        del records[1]
    best_step, best = records[-1]
    rises = stop.rises + 1 if loss > best * (1 + OVERFIT_TOLERANCE) else 0
    stop = replace(stop, records=tuple(records), evaluated_at=step, rises=rises)

    # The first steps can raise the loss before they lower it, so a rise counts early only after a fall.
    has_fallen = best < (1 - TRAINING_TOLERANCE) * records[0][1]
    if rises >= 2 and step >= patience * best_step and (has_fallen or step >= MIN_STEPS):
        reason = (
            f"the held-out loss rose from its best, {best:.4g} at step {best_step:.0f}, to {loss:.4g} (overfitting)"
        )
        return replace(stop, reason=reason)

    earlier = [record[1] for record in records if record[0] <= step / patience]
    started = has_fallen or _training_has_fallen(stop)
    if earlier and started and step >= MIN_STEPS and earlier[-1] - best < HELD_OUT_TOLERANCE * best:
        reason = f"the held-out loss settled at {best:.4g}: it improved by under 0.3% after step {step / patience:.0f}"
        return replace(stop, reason=reason)
    return stop


def _training_has_fallen(stop: Stop) -> bool:
    """Whether the last quarter is below the opening by more than the noise of so few steps could explain."""
    whole = stop.blocks[: stop.count // stop.length]
    if len(whole) < 4:
        return False
    recent, error = _mean_and_error(whole[-(len(whole) // 4) :], stop.length)
    opening_error = error * math.sqrt(stop.count / 4 / OPENING_STEPS)
    return recent + 3 * math.hypot(error, opening_error) < (1 - TRAINING_TOLERANCE) * stop.opening
