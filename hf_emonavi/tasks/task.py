"""What the recipes need to know of a task. A new one is a subclass in a file of its own, listed in `registry.py`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import transformers
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.corpus import Corpus, split_corpus
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import column, take

Example = Mapping[str, Any]
BATCH_TOKENS = 2048  # In one pass outside training.


@dataclass(frozen=True)
class Prompt:
    """What a user asks a trained model: a text, which may be the last message of a chat or the first of a pair."""

    text: str
    history: Sequence[Mapping[str, Any]] = ()
    pair: str | None = None


@dataclass(frozen=True)
class Decoding:
    chat: bool = True
    max_new_tokens: int = 256
    temperature: float = 0.0
    on_text: Callable[[str], None] | None = None  # Takes the answer to a single prompt as it grows.


@dataclass(frozen=True)
class Answer:
    text: str
    confidence: float | None = None


@dataclass
class Findings:
    """What a model did with held-out examples, besides its loss. `samples` are the user's data, and stay local."""

    scores: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # For a score that is not over all examples.
    classes: list[dict[str, Any]] = field(default_factory=list)
    confusions: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    name: ClassVar[str]  # As stored in a run's record.
    title: ClassVar[str]  # As in "tuned for <this>".
    auto: ClassVar[str]  # The model is an AutoModelFor<this>.
    peft_type: ClassVar[str]
    pipeline_tag: ClassVar[str]
    unit: ClassVar[str]  # What its loss is a mean over.
    # The recipes pack and chunk the passes of a plain cross-entropy themselves. Otherwise they train on `score`.
    plain_loss: ClassVar[bool] = False
    needs_whole_model: ClassVar[bool] = False  # On each process, for `notes`, so that no engine may shard it.

    labels: tuple[str, ...] = ()

    # The data.

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        """Whether these rows, and a model with this configuration, ask for the task."""
        raise NotImplementedError

    @classmethod
    def for_rows(cls, train: Source, config: Any, labels: Sequence[str]) -> "Task":
        """`labels` are those of the stage or the adapter that goes on training."""
        return cls()

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        """The rows as tokens, with at least the columns input_ids, labels, length and group."""
        raise NotImplementedError

    def corpus(
        self,
        options: DataOptions,
        train: Source,
        held_out: Source | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        chat: bool,
    ) -> Corpus:
        """`chat` says that an earlier stage had chats."""

        def encode(source: Source) -> Dataset:
            return self.examples(source, tokenizer, max_length, options)

        return split_corpus(train, held_out, encode, self.labels, options.shard_of())

    def sequences(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        """To show an example: tokens, a label or IGNORED for each, and any notes on them."""
        return [(example["input_ids"], example["labels"], {})]

    # The model.

    def model_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.auto}")

    def has_model_for(self, config: Any) -> bool:
        kind = self.model_class()
        return type(config) in kind._model_mapping or kind.__name__ in getattr(config, "auto_map", {})

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        """Refuse a model that cannot learn the task, and complete its tokenizer."""

    def model_settings(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        """The modules that train whole in any recipe. `fresh` names the tensors that loading drew at random."""
        return []

    def start_head(self, model: Any, fresh: set[str], train: Dataset) -> None:
        """Give a head that was drawn at random a better start."""

    def notes(self, model: Any, examples: Dataset, pad: int) -> dict[str, list[float]]:
        """The columns that the loss needs of the model as it is before training. See `needs_whole_model`."""
        return {}

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        """The tokens that end an answer in training."""
        return []

    # The loss.

    def count(self, example: Example) -> int:
        """How many units the example has."""
        return 1

    def score(self, model: Any, examples: Sequence[Example], pad: int) -> tuple[Tensor, Tensor | None]:
        """Each example's loss, summed over its units, and the outputs that `findings` wants of it."""
        raise NotImplementedError

    def scored(self, model: Any, examples: Dataset, pad: int) -> tuple[Tensor, Tensor | None]:
        """`score` for any number of examples, with no gradient, on the CPU."""
        order = column(examples, "length").argsort(kind="stable")[::-1].copy()
        with torch.no_grad():
            parts = [self.score(model, batch, pad) for batch in batches(take(examples, order))]
        back = torch.from_numpy(order.argsort())
        losses = torch.cat([loss for loss, _ in parts]).cpu()[back]
        outputs = [output for _, output in parts if output is not None]
        return losses, torch.cat(outputs).cpu()[back] if outputs else None

    # The result.

    def findings(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, pad: int, answers: int
    ) -> Findings:
        """`answers` is the most that may be generated."""
        raise NotImplementedError

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        raise NotImplementedError

    def usage(self, chat: bool) -> str:
        """Python that tries `model` and `tokenizer`, for the card."""
        raise NotImplementedError


def with_notes(examples: Dataset, notes: dict[str, list[float]]) -> Dataset:
    for name, values in notes.items():
        examples = examples.add_column(name, values)
    return examples


def batches(longest_first: Dataset) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for example in longest_first:
        if batch and (len(batch) + 1) * batch[0]["length"] > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(example)
    yield batch


def padded(rows: Sequence[Sequence[int]], value: int, model: Any, left: bool = False) -> Tensor:
    width = max(map(len, rows))
    filled = [[value] * (width - len(row)) + [*row] if left else [*row] + [value] * (width - len(row)) for row in rows]
    return torch.tensor(filled, device=next(model.parameters()).device)


def inputs_of(rows: Sequence[Sequence[int]], pad: int, model: Any, left: bool = False) -> dict[str, Tensor]:
    mask = padded([[1] * len(row) for row in rows], 0, model, left)
    return {"input_ids": padded(rows, pad, model, left), "attention_mask": mask}
