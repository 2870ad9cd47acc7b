"""Scores that are kept row by row, so that each has a margin of error and two models can be compared on equal rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Z = 1.959964


@dataclass(frozen=True)
class Ratio:
    """A sum over a sum: loss over tokens, or right answers over answers. Rows are the units of chance, not tokens."""

    sums: list[float]
    counts: list[float]

    @property
    def mean(self) -> float:
        return sum(self.sums) / (sum(self.counts) or 1)

    @property
    def margin(self) -> float | None:
        """Half the width of the mean's 95% interval."""
        return _margin(self._residuals())

    def change_from(self, other: "Ratio") -> tuple[float, float | None]:
        """With its margin, which is often narrower than either's own, as the rows are the same."""
        paired = len(self.sums) == len(other.sums)
        return self.mean - other.mean, _margin(self._residuals() - other._residuals()) if paired else None

    def take(self, rows: Sequence[int]) -> "Ratio":
        return Ratio([self.sums[at] for at in rows], [self.counts[at] for at in rows])

    def _residuals(self) -> NDArray[np.float64]:
        counts = np.array(self.counts, dtype=np.float64)
        return (np.array(self.sums) - self.mean * counts) / (counts.mean() or 1)


def _margin(residuals: NDArray[np.float64]) -> float | None:
    if (free := len(residuals) - 1) < 1:
        return None
    # Student's t by its Cornish-Fisher series, which is within 1% from 3 degrees of freedom.
    series = Z + (Z**3 + Z) / (4 * free) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * free**2) + 2.555 / free**3
    return float({1: 12.706, 2: 4.303}.get(free, series) * residuals.std(ddof=1) / math.sqrt(len(residuals)))


@dataclass(frozen=True)
class Scores:
    """The two scores by which models are compared."""

    loss: Ratio
    measure: Ratio | None = None  # What the user wants more of, if there is such a thing: as a rule, right answers.

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Scores":
        return cls(Ratio(**stored["loss"]), stored["measure"] and Ratio(**stored["measure"]))

    def take(self, rows: Sequence[int]) -> "Scores":
        return Scores(self.loss.take(rows), self.measure and self.measure.take(rows))


@dataclass
class Metrics:
    """What a model did with held-out examples, besides its loss. `samples` are the user's data, and stay local."""

    scores: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # For a score that is not over the examples themselves.
    classes: list[dict[str, Any]] = field(default_factory=list)
    confusions: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)


def class_table(wanted: Any, given: Any, right: Any) -> list[dict[str, Any]]:
    """Precision, recall and F1 from three `Counter`s, for each class that is wanted or given at least once."""
    return [
        {
            "label": label,
            "precision": right[label] / (given[label] or 1),
            "recall": right[label] / (wanted[label] or 1),
            "f1": 2 * right[label] / (wanted[label] + given[label]),
            "rows": wanted[label],
        }
        for label in sorted(wanted + given)
    ]
