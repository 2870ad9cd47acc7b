"""Texts, or pairs of texts, with one label each."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, List, Value
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.examples import TOKENS, encode_rows, group_of, tokens_within
from hf_emonavi.data.labels import keep_numbering, label_key
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, Encoder, tokenize, tokenizer_digest
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import SAMPLES, SHOWN_CHARS, decoded, position_limit, spread
from hf_emonavi.tasks.task import Answer, Decoding, Example, Findings, Prompt, Task, inputs_of, padded

logger = logging.getLogger(__name__)

CONFUSIONS = 10
RESPONSE_BATCH = 32


class Classifier(Task):
    """What all tasks of a sequence classifier share. A row's `target` has a number for each of the model's outputs."""

    auto = "SequenceClassification"
    peft_type = "SEQ_CLS"
    pipeline_tag = "text-classification"
    unit = "row"
    problem_type = "single_label_classification"

    def target(self, row: Row) -> list[float]:
        raise NotImplementedError

    def loss(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        raise NotImplementedError

    def read(self, logits: Tensor) -> Answer:
        """What one row's outputs say."""
        raise NotImplementedError

    def wanted(self, example: Example) -> str:
        """The right answer, as `read` would put it."""
        raise NotImplementedError

    def measure(self, logits: Tensor, examples: Dataset) -> Findings:
        raise NotImplementedError

    def number(self, label: str) -> int:
        for spell in (str, label_key):
            if spell(label) in (spelt := list(map(spell, self.labels))):
                return spelt.index(spell(label))
        raise UserError(f"the label {listed([label])} is not among those trained: {listed(self.labels)}.")

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        def encode(row: Row) -> dict[str, Any]:
            example, cut = _encoded(tokenizer, max_length, row["text"], row.get("pair"))
            return example | {
                "labels": [0],
                "target": self.target(row),
                "group": group_of(row["text"], row.get("pair", "")),
                "remark": f"cut at --max_length {max_length}" * cut,
            }

        settings = [self.name, self.labels, tokenizer_digest(tokenizer), max_length]
        return encode_rows(source, encode, {"target": List(Value("float32")), "token_type_ids": TOKENS}, settings)

    def sequences(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        ids = example["input_ids"]
        return [(ids, [IGNORED] * len(ids), {"label": self.wanted(example)})]

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        if not self.has_model_for(config):
            raise UserError(f"{name} is a {config.model_type} model, of which Transformers has no classifier.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UserError(f"The tokenizer of {name} has no EOS token.")

    def model_settings(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
            "ignore_mismatched_sizes": True,
        }

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        children = model.named_children()
        tops = [name for name, child in children if child is not model.base_model and [*child.parameters()]]
        return sorted({*tops, *(key.rpartition(".")[0] for key in fresh if key.partition(".")[0] not in tops)})

    def score(self, model: Any, examples: Sequence[Example], pad: int) -> tuple[Tensor, Tensor | None]:
        logits = _logits(model, examples, pad)
        return self.loss(logits, examples), logits.detach()

    def findings(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, pad: int, answers: int
    ) -> Findings:
        logits = self.scored(model, examples, pad)[1]
        assert logits is not None
        found = self.measure(logits, examples)
        for at in spread(range(len(examples)), min(SAMPLES, answers)):
            text = decoded(tokenizer, examples[at]["input_ids"])[:SHOWN_CHARS]
            found.samples.append(
                {"prompt": text, "wanted": self.wanted(examples[at]), "answer": self.read(logits[at]).text}
            )
        return found

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        limit = min(position_limit(model), tokenizer.model_max_length)
        examples = [_encoded(tokenizer, limit, prompt.text, prompt.pair)[0] for prompt in prompts]
        if not all(example["length"] for example in examples):
            raise UserError("The prompt is empty.")
        pad = model.config.get_text_config().pad_token_id
        with torch.no_grad():
            parts = [examples[at : at + RESPONSE_BATCH] for at in range(0, len(examples), RESPONSE_BATCH)]
            return [self.read(row) for part in parts for row in _logits(model, part, pad).cpu()]


class Classification(Classifier):
    name = "classification"
    title = "text classification"
    plain_loss = True

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() == "labelled"

    @classmethod
    def for_rows(cls, train: Source, config: Any, labels: Sequence[str]) -> Task:
        """Keeps the numbering of a classifier that goes on training."""
        labels = labels or keep_numbering(train.labels(), [name for _, name in sorted(config.id2label.items())])
        if len(labels) < 2:
            raise UserError(
                f"{train.name}: every row has the label {labels[0]!r}. For plain text, give --text_column alone."
            )
        return cls(tuple(labels))

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        if not self.plain_loss or has_pairs(source):
            return super().examples(source, tokenizer, max_length, options)
        examples = tokenize(source.rows, Encoder(tokenizer, max_length, self.labels), source.name)
        logger.info("%s: %s.", source.name, examples.summary)
        return examples.dataset

    def target(self, row: Row) -> list[float]:
        return [self.number(row["label"])]

    def loss(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        return functional.cross_entropy(logits, _numbers(examples).to(logits.device), reduction="none")

    def read(self, logits: Tensor) -> Answer:
        return Answer(self.labels[int(logits.argmax())], float(logits.softmax(-1).max()))

    def wanted(self, example: Example) -> str:
        return self.labels[int(_numbers([example]))]

    def measure(self, logits: Tensor, examples: Dataset) -> Findings:
        wanted, given = _numbers(examples), logits.argmax(1)
        found = class_scores(
            self.labels, *(functional.one_hot(side, len(self.labels)).bool() for side in (wanted, given))
        )
        found.scores = {"accuracy": float((wanted == given).float().mean())} | found.scores
        wrong = Counter(
            (one, other) for one, other in zip(wanted.tolist(), given.tolist(), strict=True) if one != other
        )
        found.confusions = [
            {"label": self.labels[one], "taken_for": self.labels[other], "rows": rows}
            for (one, other), rows in wrong.most_common(CONFUSIONS)
        ]
        return found

    def usage(self, chat: bool) -> str:
        return f"{LOGITS}\nprint(model.config.id2label[int(logits.argmax())])"


class PairClassification(Classification):
    name = "pair_classification"
    title = "classifying pairs of texts"
    plain_loss = False  # A pair has token types.

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() == "labelled" and has_pairs(train)

    def usage(self, chat: bool) -> str:
        return super().usage(chat).replace('"Some text."', '"One text.", "Another text."')


LOGITS = 'logits = model(**tokenizer("Some text.", return_tensors="pt")).logits[0].detach()'


def has_pairs(source: Source) -> bool:
    return "pair" in next(row for row in source.each() if row["text"])


def class_scores(labels: Sequence[str], wanted: Tensor, given: Tensor) -> Findings:
    """From truth values by row and class. The macro F1 is over the classes that are wanted or given at least once."""
    right, rows, guesses = ((wanted & given).sum(0), wanted.sum(0), given.sum(0))
    columns = {"precision": right / guesses, "recall": right / rows, "f1": 2 * right / (rows + guesses), "rows": rows}
    classes: list[dict[str, Any]] = [
        {"label": label, **{name: values[at].nan_to_num().item() for name, values in columns.items()}}
        for at, label in enumerate(labels)
        if rows[at] + guesses[at]
    ]
    return Findings({"macro_f1": sum(one["f1"] for one in classes) / max(1, len(classes))}, classes=classes)


def _numbers(examples: Any) -> Tensor:
    return torch.tensor([int(one.get("target", one["labels"])[0]) for one in examples])


def _encoded(tokenizer: Any, max_length: int, text: str, pair: str | None) -> tuple[dict[str, Any], bool]:
    encoded, cut = tokens_within(tokenizer, max_length, text=text, text_pair=pair)
    ids = encoded["input_ids"]
    return {"input_ids": ids, "token_type_ids": encoded.get("token_type_ids") or [], "length": len(ids)}, cut


def _logits(model: Any, examples: Sequence[Example], pad: int) -> Tensor:
    inputs = inputs_of([one["input_ids"] for one in examples], pad, model)
    if any(any(one.get("token_type_ids", ())) for one in examples):
        inputs["token_type_ids"] = padded([one["token_type_ids"] for one in examples], 0, model)
    logits: Tensor = model(**inputs).logits.float()
    return logits
