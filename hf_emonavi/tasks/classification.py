"""Texts, or pairs of texts, with one label each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from torch import Tensor

from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Example
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.heads import LOGITS, Classifier
from hf_emonavi.tasks.task import Answer, Task
from hf_emonavi.training.scores import Metrics, class_table

CONFUSIONS = 10


class Classification(Classifier):
    name = "classification"
    title = "text classification"
    kinds = ("labelled",)
    measure = "accuracy"

    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> Task:
        task = super().for_rows(train, config, options, labels)
        if len(task.labels) < 2:
            raise UserError(
                f"{train.name}: every row has the label {task.labels[0]!r}. For plain text, give --text_column alone."
            )
        return task

    def target(self, row: Row) -> dict[str, Any]:
        number = self.number(row["label"])
        return {"target": [number], "stratum": number}

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        return super().loss(logits, labels.long(), smoothing)

    def read(self, logits: Tensor) -> Answer:
        return Answer(self.labels[int(logits.argmax())], float(logits.softmax(-1).max()))

    def wanted(self, example: Example) -> str:
        return self.labels[example["stratum"]]

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        wanted = [self.labels[number] for number in examples["stratum"][:]]
        given = [self.read(logits).text for logits in predictions]
        pairs = list(zip(wanted, given, strict=True))
        found = macro_f1(Counter(wanted), Counter(given), Counter(one for one, other in pairs if one == other))
        found.confusions = [
            {"label": one, "taken_for": other, "rows": rows}
            for (one, other), rows in Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(CONFUSIONS)
        ]
        return found

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        return "always giving the commonest class", commonest(examples["stratum"][:])

    def usage(self, chat: bool) -> str:
        return f"{LOGITS}\nprint(model.config.id2label[int(logits.argmax())])"


class PairClassification(Classification):
    name = "pair_classification"
    title = "classifying pairs of texts"

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return super().suits(train, config, options) and "pair" in next(row for row in train.each() if row["text"])

    def usage(self, chat: bool) -> str:
        return super().usage(chat).replace('"Some text."', '"One text.", "Another text."')


def macro_f1(wanted: Counter[str], given: Counter[str], right: Counter[str]) -> Metrics:
    classes = class_table(wanted, given, right)
    return Metrics({"macro_f1": sum(one["f1"] for one in classes) / max(1, len(classes))}, classes=classes)


def commonest(answers: Sequence[Any]) -> float:
    return max(Counter(answers).values()) / len(answers)
