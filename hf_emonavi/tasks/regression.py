"""Texts, or pairs of texts, with a number each."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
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
from hf_emonavi.tasks.heads import LOGITS, Classifier
from hf_emonavi.tasks.task import Answer, Task
from hf_emonavi.training.scores import Metrics

logger = logging.getLogger(__name__)

SPREADS = (0.02, 30.0)  # The standard deviations that a new head reaches in a usual run.
LEAST_SPREAD = 0.01  # Below it, a new head's own noise makes the result worse than the labels' mean.


class Regression(Classifier):
    name = "regression"
    title = "regression"
    kinds = ("labelled",)
    smooths_labels = False
    problem_type = "regression"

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

    def start_head(self, model: Any, fresh: set[str], train: Dataset) -> None:
        """The outputs are in the data's own units, so that stock tools need no conversion. They start at its mean."""
        values = torch.tensor(train["target"][:])
        if fresh and 0 < values.std(correction=0) < LEAST_SPREAD:
            factor = 10 ** -round(math.log10(values.std()))
            raise UserError(
                f"The labels vary by only {values.std():.3g}, so a new head would end worse than their mean. "
                f"Multiply them by {factor:,}, and divide the model's answers by the same."
            )
        if len(values) > 1 and not SPREADS[0] <= values.std() <= SPREADS[1]:
            logger.warning(
                "The labels vary by %.3g, which a head learns slowly. Scale them to vary by about 1.", values.std()
            )
        for name, param in model.named_parameters():
            if name in fresh and param.shape == (1,):
                param.data.fill_(values.mean())

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        return (logits - labels).square()[:, 0]

    def read(self, logits: Tensor) -> Answer:
        return Answer(f"{float(logits[0]):.4g}")

    def wanted(self, example: Example) -> str:
        return self.read(torch.tensor(example["target"])).text

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        wanted, given = torch.tensor(examples["target"][:]), torch.stack(list(predictions))
        scores = {"mean_absolute_error": float((given - wanted).abs().mean())}
        if len(wanted) > 2:
            scores["correlation"] = float(torch.corrcoef(torch.cat([given, wanted], 1).T)[0, 1].nan_to_num())
        return Metrics(scores)

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        wanted = torch.tensor(examples["target"][:], dtype=torch.float64)[:, 0]
        return "always giving the mean", float(wanted.var(correction=0))

    def usage(self, chat: bool) -> str:
        return f"{LOGITS}\nprint(float(logits[0]))"
