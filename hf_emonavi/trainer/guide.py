"""Held-out rows guide the rate: after a clear rise in their loss, the run goes back to its best and slows down."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hf_emonavi.control import brake, controller
from hf_emonavi.optim import EmoNavi

SHARE = 0.047  # of the work goes into looks, in runs of SHORT_RUN steps or more
SHORT_RUN = 200
GROWTH = 1.55  # of the run from look to look before that; just over the stop's 1.5, so that each look can end it
FORWARD_COST = 0.45  # of training on the same tokens, with LoRA; less with full weights
BATCHES, FEWEST_ROWS = 3, 8  # in a look
STANDARD_ERRORS = 1.5  # in a clear rise. One row alone, however far it rises, makes exactly 1
CUT, RECOVERY = 4.0, 2.0  # of the rate, after a rise and after a new best


def rows_to_watch(batch_rows: int) -> int:
    return max(FEWEST_ROWS, BATCHES * batch_rows)


def is_due(step: int, batches: float) -> bool:
    """Whether to look after this step, at rows worth so many batches. It counts no seconds, so a resumed run agrees."""

    def affordable(steps: int) -> int:
        looks = SHARE * max(steps, SHORT_RUN) / (FORWARD_COST * max(batches, BATCHES))
        return max(1, int(looks + math.log(min(max(steps, 1) / SHORT_RUN, 1), GROWTH)))

    return step == 0 or affordable(step) > affordable(step - 1)


def is_clearly_positive(values: Tensor) -> bool:
    """Whether the mean is well above its error. Rows differ far more than one row does from look to look."""
    error = values.std() / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return not bool(values.mean() <= STANDARD_ERRORS * error)  # so also if it is not a number


@dataclass(frozen=True)
class Best:
    step: int
    losses: Tensor
    weights: list[Tensor]  # in host memory


class Guide:
    """`measure` gives each watched row's summed loss under the averaged weights, the same on every process."""

    def __init__(self, optimizer: EmoNavi, measure: Callable[[], Tensor], batches: float) -> None:
        self._optimizer, self._measure, self._batches = optimizer, measure, batches
        self._best: Best | None = None
        self._latest: tuple[int, Tensor] | None = None

    def after(self, step: int) -> int | None:
        """Call this before the first step and after each. Returns the step that the run went back to, if it did."""
        if not is_due(step, self._batches):
            return None
        losses, best, optimizer = self._measure(), self._best, self._optimizer
        self._latest, factor, back = (step, losses), optimizer.control.rate.brake.factor, None
        if best is None or losses.sum() < best.losses.sum():
            self._best = best = None  # make room first
            self._best, factor = Best(step, losses, optimizer.snapshot()), min(RECOVERY * factor, 1.0)
        elif is_clearly_positive(losses - best.losses):
            optimizer.rewind(best.weights)
            factor, back = max(factor / CUT, brake.FLOOR), best.step
        optimizer.control = controller.guided(optimizer.control, factor)
        return back

    def finish(self, step: int, lowest: bool) -> int:
        """Leave the result in the model and return its step: the last unless it is clearly worse, or the `lowest`."""
        if self._best is None:
            return step
        losses = self._latest[1] if self._latest and self._latest[0] == step else self._measure()
        rise = losses - self._best.losses
        if is_clearly_positive(rise) or (lowest and rise.sum() > 0):
            self._optimizer.rewind(self._best.weights)
            return self._best.step
        return step

    def save(self, path: Path) -> None:
        torch.save({"best": self._best and vars(self._best), "latest": self._latest}, path)

    def load(self, path: Path) -> None:
        saved = torch.load(path, weights_only=True)
        self._best, self._latest = saved["best"] and Best(**saved["best"]), saved["latest"]

    def load_shards(self, paths: list[Path], recut: Callable[[list[list[Tensor]]], list[Tensor]]) -> None:
        """From the files of another number of processes. `recut` makes this one's snapshot of all theirs."""
        saved = [torch.load(path, weights_only=True, mmap=True) for path in paths]
        if best := saved[0]["best"]:
            self._best = Best(best["step"], best["losses"].clone(), recut([own["best"]["weights"] for own in saved]))
        self._latest = copy.deepcopy(saved[0]["latest"])
