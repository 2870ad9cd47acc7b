"""The training and held-out examples of a run."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.arrow import choose_split, load_splits
from hf_emonavi.data.digests import digest
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import load_file, load_split
from hf_emonavi.data.split import hold_out
from hf_emonavi.data.tokens import Encoder, column, take, tokenize
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The rows of one file or split."""

    name: str
    rows: Dataset

    def _each(self) -> Iterator[dict[str, Any]]:
        for batch in self.rows.with_format("arrow").iter(100):
            yield from batch.to_pylist()

    def identity(self) -> str:
        """The same for the same rows, whatever the file's name, format or line ends."""
        return f"{len(self.rows)} rows with digest {digest(self._each())}"

    def kind(self) -> str:
        """One of "chat", "text" and "labelled"."""
        row = next((row for row in self._each() if row["messages"] or row["text"]), None)
        if row is None:
            raise UserError(
                f"{self.name}: nothing to train on: every row has an empty prompt, response, text or label."
            )
        return "chat" if row["messages"] else "labelled" if row["label"] else "text"

    def labels(self) -> list[str]:
        """The names of the classes, with whole numbers in their own order; none unless the rows are labelled."""
        names = set(self.rows.unique("label")) - {""} if self.kind() == "labelled" else set()
        return sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name))


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    held_out: Dataset
    labels: list[str]
    replayed: int = 0  # How many of the training examples are from earlier stages.


def read_sources(options: DataOptions) -> tuple[Source, Source | None]:
    """The training rows, and the held-out rows if the user has any."""
    columns = options.columns()

    def from_split(splits: dict[str, Dataset], split: str, name: str) -> Source:
        source = name if len(splits) == 1 else f"{name} ({split})"
        return Source(source, load_split(choose_split(splits, split, name), source, columns))

    def from_file(name: str) -> Source:
        if (path := Path(name).expanduser()).is_dir():
            return from_split(load_splits(str(path)), options.dataset_eval_split or "train", name)
        return Source(name, load_file(path, columns, options.separator))

    held_out = None if options.eval_file is None else from_file(options.eval_file)
    if options.train_file is not None and not Path(options.train_file).expanduser().is_dir():
        return from_file(options.train_file), held_out

    name = str(Path(options.train_file).expanduser() if options.train_file else options.dataset_name)
    splits = load_splits(name, options.dataset_config)
    usual = "validation" in splits and options.dataset_train_split != "validation"
    if held_out is None and (options.dataset_eval_split or usual):
        held_out = from_split(splits, options.dataset_eval_split or "validation", name)
    return from_split(splits, options.dataset_train_split, name), held_out


def build_corpus(
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    labels: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
) -> Corpus:
    """Tokenize the rows, say what became of them, and hold some out if the user did not: the same in each shard."""
    if held_out is not None and (held_out.kind() == "labelled") != (train.kind() == "labelled"):
        raise UserError(f"Of {train.name} and {held_out.name}, only one has labels.")
    encoder = Encoder(tokenizer, max_length, labels)

    def encode(source: Source) -> Dataset:
        examples = tokenize(source.rows, encoder, source.name)
        logger.info("%s: %s.", source.name, examples.summary)
        return examples.dataset

    examples = encode(train)
    groups = column(examples, "group")
    if held_out is None:
        kept, held = hold_out(groups)
        logger.info("Holding out %d of %d examples, none with a prompt that is trained on.", len(held), len(examples))
        held_examples = take(examples, held)
    else:
        kept, held_examples = np.arange(len(examples)), encode(held_out)
        if shared := np.isin(column(held_examples, "group"), groups).sum():
            logger.warning("%s: %d held-out examples have a prompt that is also trained on.", held_out.name, shared)
    number, count = shard
    if count > len(kept):
        raise UserError(f"{train.name} has {len(kept)} examples to train on, too few for {count} shards.")
    return Corpus(take(examples, kept[number - 1 :: count]), held_examples, list(labels))


def with_replay(corpus: Corpus, earlier: Sequence[Corpus], share: float) -> Corpus:
    """Add `share` times as many examples, drawn evenly from earlier stages. No new or held-out prompt is among them."""
    barred = np.concatenate(
        [column(part, "group") for part in (corpus.train, *(c.held_out for c in (corpus, *earlier)))]
    )
    samples = []
    for stage in earlier:
        allowed = np.flatnonzero(~np.isin(column(stage.train, "group"), barred))
        chosen = np.random.RandomState(0).permutation(allowed)[: round(share * len(corpus.train) / len(earlier))]
        if len(chosen):
            samples.append(take(stage.train, chosen))
            barred = np.concatenate([barred, column(samples[-1], "group")])
    train = concatenate_datasets([corpus.train, *samples])
    return dataclasses.replace(corpus, train=train, replayed=len(train) - len(corpus.train))
