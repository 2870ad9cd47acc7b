"""What the recipes need to know of a task. A new one is a subclass in a file of its own, listed in `registry.py`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.batches import Padding, trained_tokens
from hf_emonavi.data.digests import digest_files
from hf_emonavi.data.examples import encode_source
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, Encoder, Example, length_limit
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Decoding
from hf_emonavi.training.forward import Forward
from hf_emonavi.training.scores import Metrics

MAX_LENGTH = 1024

Batch = dict[str, Tensor]
"""The model's inputs, with what the loss needs under "labels"."""


@dataclass(frozen=True)
class Prompt:
    """What a user asks a trained model: a text, which may be the last message of a chat or the first of a pair."""

    text: str
    history: Sequence[Mapping[str, Any]] = ()
    pair: str | None = None


@dataclass(frozen=True)
class Answer:
    text: str
    confidence: float | None = None


@dataclass(frozen=True)
class Exchange:
    """A held-out prompt, the answer that the data has, and the model's. One that is not known must be generated."""

    prompt: str
    wanted: str
    answer: str | None = None
    score: float | None = None  # 1 if it is right and 0 if it is wrong, unless the user's metric says otherwise.
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Task:
    name: ClassVar[str]  # As stored in a run's record.
    title: ClassVar[str]  # As in "tuned for <this>".
    kinds: ClassVar[tuple[str, ...]]  # Of the rows that it learns from, as `kind_of_row` names them.
    auto: ClassVar[str]  # The model is an AutoModelFor<this>.
    peft_type: ClassVar[str]
    pipeline_tag: ClassVar[str]
    unit: ClassVar[str]  # What its loss is a mean over.
    measure: ClassVar[str | None] = None  # The name of the score that `right` counts.
    columns: ClassVar[dict[str, Any]] = {}  # Of its examples, besides those that all have.
    generates: ClassVar[bool] = False  # Its answers are written token by token.
    # Its loss compares the model with the model as it began. Each example then gets that one's prediction as
    # "reference", and dropout is off.
    needs_reference: ClassVar[bool] = False
    smooths_labels: ClassVar[bool] = True

    labels: tuple[str, ...] = ()

    # From rows to examples.

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        """Whether these rows, and a model with this configuration, ask for the task."""
        return train.kind() in cls.kinds

    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> "Task":
        """`labels` are those of the stage, adapter or run that goes on training."""
        return cls()

    def encoder(
        self, config: Any, tokenizer: PreTrainedTokenizerBase, options: DataOptions, source: Source, chat: bool
    ) -> Encoder:
        """`chat` says that the run has chats, if not in this source."""
        if options.chat_template:
            raise UserError(f"A model for {self.title} reads its text as it is, so it takes no --chat_template.")
        return Encoder(tokenizer, length_limit(config, tokenizer, options.max_length, MAX_LENGTH))

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        """The examples of a row, which as a rule is one. `data/examples.py` lists their keys."""
        raise NotImplementedError

    def examples(self, source: Source, encoder: Encoder) -> Dataset:
        code = digest_files(Path(inspect.getfile(kind)) for kind in type(self).__mro__[:-1])
        encode = functools.partial(self.encode, encoder=encoder)
        return encode_source(source, encoder, encode, self.columns, [repr(self), code, self.cache_key(encoder)])

    def cache_key(self, encoder: Encoder) -> Any:
        """Whatever else the examples depend on."""

    def shown(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        """For `emonavi data`: tokens, a label or IGNORED for each, and any notes on them."""
        return [(example["input_ids"], example["labels"], {})]

    # The model.

    def model_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.auto}")

    def has_model_for(self, config: Any) -> bool:
        kind = self.model_class()
        return type(config) in kind._model_mapping or kind.__name__ in getattr(config, "auto_map", {})

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        """Refuse a model that cannot learn the task, and complete its tokenizer."""
        if not self.has_model_for(config):
            raise UserError(f"{name} is a {config.model_type} model, which Transformers cannot use for {self.title}.")

    def model_settings(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        """The modules that train whole in any recipe. `fresh` names the tensors that loading drew at random."""
        return []

    def prepare(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        """Tell a model that was just loaded what it must know of its tokenizer."""

    def saved_in(self, name: str | Path, revision: str | None = None) -> "Task":
        """The task as it must be to read the outputs of these weights."""
        return self

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        """The tokens that end an answer in training."""
        return []

    # From examples to a loss.

    def count(self, example: Example) -> int:
        """How many units the example has."""
        return trained_tokens(example)

    def collate(self, examples: Sequence[Example], pad: Padding) -> Batch:
        labels = pad([example["labels"] for example in examples], IGNORED)
        return pad.inputs([example["input_ids"] for example in examples]) | {"labels": labels}

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """Each example's, summed over its units. The default is the cross-entropy."""
        flat = logits.flatten(0, -2), labels.flatten()
        each = functional.cross_entropy(*flat, reduction="none", label_smoothing=smoothing)
        return each.view(len(labels), -1).sum(1)

    def predict(self, logits: Tensor, labels: Tensor) -> list[Any]:
        """For each example, what the scores need of the model's output. The default is its choice for each label."""
        return [
            chosen[own != IGNORED].tolist() for chosen, own in zip(logits.argmax(-1).cpu(), labels.cpu(), strict=True)
        ]

    def score(self, forward: Forward, examples: Sequence[Example]) -> tuple[Tensor, list[Any]]:
        """The losses of one micro-batch, and outside training its predictions."""
        batch = forward.send(self.collate(examples, forward.pad))
        labels = batch.pop("labels")
        logits = forward.logits(batch)
        predictions = [] if torch.is_grad_enabled() else self.predict(logits, labels)
        return self.loss(logits, labels, forward.smoothing), predictions

    # From predictions to scores and answers.

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        """An example's right answers, and all its answers. Their ratio over the held-out rows chooses the weights."""
        return 0, 0

    def metrics(self, examples: Dataset, predictions: Sequence[Any]) -> Metrics:
        """Any further scores."""
        return Metrics()

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        """An answer that needs no model, and its `measure` on these examples, or with no measure its loss."""
        return None

    def exchanges(self, example: Example, prediction: Any, tokenizer: PreTrainedTokenizerBase) -> list[Exchange]:
        raise NotImplementedError

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        raise NotImplementedError

    def loading_settings(self) -> str:
        """What the card must add to the arguments of `from_pretrained`."""
        return ""

    def usage(self, chat: bool) -> str:
        """Python that tries `model` and `tokenizer`, for the card."""
        raise NotImplementedError
