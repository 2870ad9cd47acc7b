"""A model's scores on held-out examples, beside those of its base."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hf_emonavi.tasks.task import Findings

NAMES = {"macro_f1": "macro F1"}
SHARES = ("accuracy", "preference_accuracy", "exact_match", "right_tool_calls")
Z = 1.959964


@dataclass
class Evaluation:
    loss: float
    margin: float | None  # Half the width of the loss's 95% interval.
    examples: int
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Evaluation":
        return cls(stored["loss"], stored["margin"], stored["examples"], Findings(**stored["findings"]))

    def numbers(self) -> dict[str, Any]:
        """All that may be published: none of the user's rows."""
        interval = None if self.margin is None else [max(0.0, self.loss - self.margin), self.loss + self.margin]
        return {"loss": self.loss, "loss_interval": interval, **self.findings.scores}

    def cells(self) -> Iterator[tuple[str, str]]:
        yield "loss", f"{self.loss:.4f}" + ("" if self.margin is None else f" ± {self.margin:.4f}")
        for name, value in self.findings.scores.items():
            of = f" of {self.findings.counts[name]}" if name in self.findings.counts else ""
            yield NAMES.get(name, name.replace("_", " ")), f"{value:.1%}{of}" if name in SHARES else f"{value:.3f}"


def margin(sums: ArrayLike, counts: ArrayLike) -> float | None:
    """Of the 95% interval of sum(sums) / sum(counts). Examples are the units of chance, not their tokens."""
    sums, counts = np.asarray(sums, dtype=np.float64), np.asarray(counts, dtype=np.float64)
    if (free := len(sums) - 1) < 1:
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    # Student's t by its Cornish-Fisher series, which is within 1% from 3 degrees of freedom.
    series = Z + (Z**3 + Z) / (4 * free) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * free**2) + 2.555 / free**3
    return float({1: 12.706, 2: 4.303}.get(free, series) * residuals.std(ddof=1) / math.sqrt(len(sums)) / counts.mean())


def comparison(before: Evaluation | None, after: Evaluation, names: tuple[str, str]) -> list[list[str]]:
    """A table with a heading, and a row for each score."""
    earlier = dict(before.cells()) if before else {}
    rows = [[f"{after.examples:,} held-out examples", *names]]
    rows += [[name, earlier.get(name, ""), value] for name, value in after.cells()]
    return rows if before else [[row[0], row[2]] for row in rows]
