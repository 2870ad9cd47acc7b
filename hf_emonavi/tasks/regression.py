"""Texts, or pairs of texts, with a number each."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from hf_emonavi.data.labels import are_quantities
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Example
from hf_emonavi.errors import UserError
from hf_emonavi.models.units import Units, head_tensors
from hf_emonavi.tasks.heads import LOGITS, Classifier
from hf_emonavi.tasks.task import Answer, Task
from hf_emonavi.training.scores import Metrics


@dataclass(frozen=True)
class Regression(Classifier):
    name = "regression"
    title = "regression"
    kinds = ("labelled",)
    smooths_labels = False
    problem_type = "regression"

    units: Units = field(default=Units(), repr=False)  # Of the model's output. No example depends on them.

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        if not super().suits(train, config, options) or options.regression is not None:
            return super().suits(train, config, options) and bool(options.regression)
        return are_quantities(Counter(row["label"] for row in train.each() if row["label"]))

    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> Task:
        return cls(("value",))

    def target(self, row: Row) -> dict[str, Any]:
        try:
            if math.isfinite(value := float(row["label"])):
                return {"target": [value]}
        except ValueError:
            pass
        raise UserError(f"the label {listed([row['label']])} is not a number with a decimal point.")

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        """With the last norm, if the result is to have the labels' offset in its bias."""
        norm = head_tensors(model).get("norm") if self.units.offset else None
        return super().heads(model, fresh) + ([norm.removesuffix(".bias")] if norm else [])

    def saved_in(self, name: str | Path, revision: str | None = None) -> Task:
        return replace(self, units=Units.of(name, revision))

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """Training sees it standardised, and the scores are in the data's units."""
        squares = (logits - (labels - self.units.offset) / self.units.scale).square()[:, 0]
        return squares if torch.is_grad_enabled() else squares * self.units.scale**2

    def read(self, logits: Tensor) -> Answer:
        return Answer(_written(self._labels(logits).item()))

    def _labels(self, logits: Tensor) -> Tensor:
        return self.units.offset + self.units.scale * logits.double()

    def wanted(self, example: Example) -> str:
        return _written(example["target"][0])

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        wanted = torch.tensor(examples["target"][:], dtype=torch.float64)
        given = self._labels(torch.stack(list(predictions)))
        scores = {"mean_absolute_error": float((given - wanted).abs().mean())}
        if len(wanted) > 2:
            scores["correlation"] = float(torch.corrcoef(torch.cat([given, wanted], 1).T)[0, 1].nan_to_num())
        return Metrics(scores)

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        wanted = torch.tensor(examples["target"][:], dtype=torch.float64)[:, 0]
        return "always giving the mean", float(wanted.var(correction=0))

    def loading_settings(self) -> str:
        """In 16 bits, no number lies between 2016 and 2024."""
        return "" if self.units.offset else ', dtype="float32"'

    def usage(self, chat: bool) -> str:
        scale = f"{self.units.scale!r} * " if self.units.scale != 1 else ""
        offset = f"{self.units.offset!r} + " if self.units.offset else ""
        return f"{LOGITS}\nprint({offset}{scale}float(logits[0]))"


def _written(value: float) -> str:
    return f"{value:.6g}"
