"""Texts or pairs that are labelled 0 and 1, for a model whose trained head has one output."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from torch import Tensor

from hf_emonavi.data.labels import label_key
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Example
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.classification import PairClassification, commonest
from hf_emonavi.tasks.heads import LOGITS, labels_of
from hf_emonavi.tasks.multilabel import MultiLabel
from hf_emonavi.tasks.task import Answer, Task
from hf_emonavi.training.scores import Metrics

TRUTH = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}


class Reranking(MultiLabel):
    """The output is the logit of the label 1."""

    name = "reranking"
    title = "scoring relevance"
    kinds = ("labelled",)
    measure = "accuracy"

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        if options.regression or not (super().suits(train, config, options) and cls.has_trained_head(config)):
            return False
        return config.num_labels == 1 and all(label_key(row["label"]) in TRUTH for row in train.each() if row["label"])

    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> Task:
        """An adapter or a run of 0.5.0 has put two classes in the head's place."""
        return PairClassification(tuple(labels)) if len(labels) > 1 else cls(tuple(labels_of(config)))

    def target(self, row: Row) -> dict[str, Any]:
        if (truth := TRUTH.get(label_key(row["label"]))) is None:
            raise UserError(f"the label {listed([row['label']])} is neither 0 nor 1.")
        return {"target": [truth]}

    def read(self, logits: Tensor) -> Answer:
        return Answer(str(int(logits[0] > 0)), super().read(logits).confidence)

    def wanted(self, example: Example) -> str:
        return str(int(example["target"][0]))

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        return Metrics()

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        return "always giving the commonest class", commonest(list(map(tuple, examples["target"][:])))

    def usage(self, chat: bool) -> str:
        return LOGITS.replace('"Some text."', '"A query.", "A passage."') + "\nprint(float(logits[0].sigmoid()))"
