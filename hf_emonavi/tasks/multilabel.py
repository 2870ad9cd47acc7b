"""Texts with any number of labels each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from hf_emonavi.data.rows import Row
from hf_emonavi.data.tokens import Example
from hf_emonavi.tasks.classification import commonest, macro_f1
from hf_emonavi.tasks.heads import LOGITS, Classifier
from hf_emonavi.tasks.task import Answer
from hf_emonavi.training.scores import Metrics


class MultiLabel(Classifier):
    name = "multi_label"
    title = "classification with several labels"
    kinds = ("tagged",)
    measure = "exact_match"
    smooths_labels = False
    problem_type = "multi_label_classification"

    def target(self, row: Row) -> dict[str, Any]:
        numbers = set(map(self.number, row["labels"]))
        return {"target": [float(number in numbers) for number in range(len(self.labels))]}

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)

    def read(self, logits: Tensor) -> Answer:
        """The confidence is that of the least certain of its decisions."""
        return Answer(", ".join(self._named(logits.tolist())), float(logits.abs().min().sigmoid()))

    def wanted(self, example: Example) -> str:
        return ", ".join(self._named(example["target"]))

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        wanted, given, right = Counter[str](), Counter[str](), Counter[str]()
        for target, logits in zip(examples["target"][:], predictions, strict=True):
            own, chosen = self._named(target), self._named(logits.tolist())
            wanted.update(own)
            given.update(chosen)
            right.update(set(own) & set(chosen))
        return macro_f1(wanted, given, right)

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        return "always giving the commonest labels", commonest(list(map(tuple, examples["target"][:])))

    def usage(self, chat: bool) -> str:
        return f"{LOGITS}\nprint([label for number, label in model.config.id2label.items() if logits[number] > 0])"

    def _named(self, values: Iterable[float]) -> list[str]:
        return [label for label, value in zip(self.labels, values, strict=True) if value > 0]
