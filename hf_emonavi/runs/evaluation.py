"""A model's scores on held-out examples, and the verdict on them: better than what?"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hf_emonavi.training.scores import Metrics, Scores

NAMES = {"macro_f1": "macro F1", "entity_f1": "entity F1"}
SHARES = ("accuracy", "preference_accuracy", "exact_match", "right_tool_calls")
FEWEST_CHANCES = 8  # To beat the trivial answer: the held-out answers that it gets wrong.
ROUNDING = 1e-6  # Of a loss.


@dataclass
class Evaluation:
    loss: float
    margin: float | None  # Half the width of the loss's 95% interval.
    examples: int
    metrics: Metrics = field(default_factory=Metrics)
    scores: Scores | None = None  # Row by row. A result's files do not keep them.
    earlier_stages: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, stored: dict[str, Any] | None) -> "Evaluation | None":
        if stored is None:
            return None
        metrics = Metrics(**stored.get("metrics", stored.get("findings", {})))  # Up to 0.5.0, the second.
        scores = Scores.read(stored["scores"]) if stored.get("scores") else None
        return cls(
            stored["loss"], stored["margin"], stored["examples"], metrics, scores, stored.get("earlier_stages", {})
        )

    def stored(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "margin": self.margin,
            "examples": self.examples,
            "metrics": dataclasses.asdict(self.metrics),
        }

    def numbers(self) -> dict[str, Any]:
        """All that may be published: none of the user's rows."""
        interval = None if self.margin is None else [max(0.0, self.loss - self.margin), self.loss + self.margin]
        return {"loss": self.loss, "loss_interval": interval, **self.metrics.scores}

    def cells(self) -> Iterator[tuple[str, str]]:
        yield "loss", figure(self.loss) + ("" if self.margin is None else f" ± {figure(self.margin)}")
        for name, value in self.metrics.scores.items():
            of = f" of {self.metrics.counts[name]}" if name in self.metrics.counts else ""
            yield _title(name), _shown(name, value) + of


def figure(value: float, decimals: int = 4, sign: str = "") -> str:
    """A regression's errors are in the data's units, and may be too small for a few decimals."""
    return format(value, f"{sign}.2e" if 0 < abs(value) < 10**-decimals else f"{sign}.{decimals}f")


def _title(name: str) -> str:
    return NAMES.get(name, name.replace("_", " "))


def _shown(name: str, value: float) -> str:
    return f"{value:.1%}" if name in SHARES else f"{value:.4g}" if name == "loss" else figure(value, 3)


def described(name: str, value: float) -> str:
    return f"{_title(name)} {_shown(name, value)}"


def comparison(before: Evaluation | None, after: Evaluation, names: tuple[str, str]) -> list[list[str]]:
    """A table with a heading, and a row for each score."""
    earlier = dict(before.cells()) if before else {}
    rows = [[f"{after.examples:,} held-out examples", *names]]
    rows += [[name, earlier.get(name, ""), value] for name, value in after.cells()]
    return rows if before else [[row[0], row[2]] for row in rows]


@dataclass(frozen=True)
class Verdict:
    sentence: str
    improved: bool  # On what it began from, if not clearly.
    useful: bool | None  # It beats the answer that needs no model. None if the rows are too few to tell.


def judge(
    result: Evaluation, start: Evaluation | None, trivial: tuple[str, float] | None, measure: str | None
) -> Verdict:
    """Only a result that clearly beats its start, and the trivial answer too, is called better.

    `trivial` is that answer, with its value of the task's `measure`, or with no measure its loss.
    """
    verdict = _against_start(result, start, "metric" if "metric" in result.metrics.scores else measure)
    if trivial is None or not verdict.improved:
        return verdict
    name, own = (measure, result.metrics.scores[measure]) if measure else ("loss", result.loss)
    if own > trivial[1] if measure else own < trivial[1]:
        return verdict
    figures = f"its {_title(name)} is {_shown(name, own)}, against {_shown(name, trivial[1])}"
    if (
        result.scores
        and result.scores.measure
        and sum(result.scores.measure.counts) * (1 - trivial[1]) < FEWEST_CHANCES
    ):
        advice = "Evaluate it on more rows"
        return Verdict(f"These rows are too few to tell the result from {trivial[0]}: {figures}. {advice}.", True, None)
    return Verdict(f"The result is no better than {trivial[0]}: {figures}.", True, False)


def _against_start(result: Evaluation, start: Evaluation | None, measure: str | None) -> Verdict:
    """Right answers decide where they differ clearly, and else the loss does."""
    if start is None:
        return Verdict("There is nothing to compare the result with.", True, True)
    change, margin, gain = result.loss - start.loss, None, 0.0
    if result.scores and start.scores:
        change, margin = result.scores.loss.change_from(start.scores.loss)
        if result.scores.measure and start.scores.measure:
            gain, doubt = result.scores.measure.change_from(start.scores.measure)
            gain = gain if doubt is not None and abs(gain) > doubt else 0.0
    figures = f"the loss changed by {figure(change, sign='+')}"
    figures += "" if margin is None else f" ± {figure(margin)} (95% interval)"
    if measure in start.metrics.scores and (start.metrics.scores[measure] or result.metrics.scores[measure]):
        then, now = (_shown(measure, side.metrics.scores[measure]) for side in (start, result))
        figures += f", and the {_title(measure)} went from {then} to {now}"
    rounding = ROUNDING * start.loss
    improved = gain > 0 if gain else change < -rounding
    if gain or not abs(change) <= max(margin or 0, rounding):
        return Verdict(f"The result is {'better' if improved else 'worse'}: {figures}.", improved, True)
    return Verdict(f"These rows cannot tell them apart: {figures}.", improved, True)
