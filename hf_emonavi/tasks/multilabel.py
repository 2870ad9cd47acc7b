"""Texts with any number of labels each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from hf_emonavi.data.labels import classes, keep_numbering
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.classification import LOGITS, Classifier, class_scores
from hf_emonavi.tasks.task import Answer, Example, Findings, Task


class MultiLabel(Classifier):
    name = "multi_label"
    title = "classification with several labels"
    problem_type = "multi_label_classification"

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() == "tagged"

    @classmethod
    def for_rows(cls, train: Source, config: Any, labels: Sequence[str]) -> Task:
        found = classes(Counter(label for row in train.each() for label in row.get("labels", ())), train.name)
        if not found:
            raise UserError(f"{train.name}: every row's list of labels is empty.")
        return cls(tuple(labels or keep_numbering(found, [name for _, name in sorted(config.id2label.items())])))

    def target(self, row: Row) -> list[float]:
        numbers = set(map(self.number, row["labels"]))
        return [float(number in numbers) for number in range(len(self.labels))]

    def loss(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        wanted = logits.new_tensor([one["target"] for one in examples])
        return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)

    def read(self, logits: Tensor) -> Answer:
        """The confidence is that of the least certain of its decisions."""
        return Answer(self._named(logits > 0), float(logits.abs().min().sigmoid()))

    def wanted(self, example: Example) -> str:
        return self._named(torch.tensor(example["target"]))

    def measure(self, logits: Tensor, examples: Dataset) -> Findings:
        wanted, given = torch.tensor(examples["target"][:]).bool(), logits > 0
        found = class_scores(self.labels, wanted, given)
        found.scores["exact_match"] = float((wanted == given).all(1).float().mean())
        return found

    def usage(self, chat: bool) -> str:
        return f"{LOGITS}\nprint([label for number, label in model.config.id2label.items() if logits[number] > 0])"

    def _named(self, chosen: Tensor) -> str:
        return ", ".join(label for label, on in zip(self.labels, chosen.tolist(), strict=True) if on)
