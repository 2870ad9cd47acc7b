"""The training and held-out examples of a run."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, Value, concatenate_datasets

from hf_emonavi.data.examples import column, take
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.paths import find_parts
from hf_emonavi.data.sources import Source, load_source, mixed
from hf_emonavi.data.split import Split
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    held_out: Dataset  # With the user's own rows.
    replayed: int = 0  # How many of the training examples are from earlier stages.

    def with_column(self, name: str, values: Sequence[float]) -> "Corpus":
        """`values` are for the training examples, and then for the held-out ones."""
        train = self.train.add_column(name, values[: len(self.train)])
        return dataclasses.replace(self, train=train, held_out=self.held_out.add_column(name, values[len(train) :]))


def read_sources(options: DataOptions) -> tuple[Source, Source | None]:
    """The training rows, and the held-out rows if the user has any."""
    load = functools.partial(load_source, columns=options.columns(), separator=options.separator)
    train, held_out = find_parts(options, logger.warning)
    if options.train_weights is None:
        return load(train), load(held_out) if held_out else None
    alone = (dataclasses.replace(options, train_file=[name], train_weights=None) for name in options.train_file or [])
    sources = [load(find_parts(one, lambda note: None)[0]) for one in alone]
    return mixed(sources, options.train_weights), load(held_out) if held_out else None


def with_fields(examples: Dataset, source: Source, rows: Any = None) -> Dataset:
    """Add the column "fields": the user's own row, as JSON. Pieces of a text answer nothing, so they need none."""
    rows = column(examples, "row") if rows is None else rows
    fields = [None] * len(rows) if source.kind() == "text" else take(source.rows, rows)["fields"][:]
    return examples.add_column("fields", fields, feature=Value("string"))


def split_corpus(
    train: Source, held_out: Source | None, encode: Callable[[Source], Dataset], split: Split, shard: tuple[int, int]
) -> Corpus:
    """Encode the rows, and hold some out if the user did not: the same ones in each shard."""
    if held_out is not None and (held_out.kind() == "labelled") != (train.kind() == "labelled"):
        raise UserError(f"Of {train.name} and {held_out.name}, only one has labels.")
    if held_out is not None and len(kinds := {train.kind(), held_out.kind()}) > 1 and kinds != {"chat", "text"}:
        raise UserError(f"{train.name} and {held_out.name} have different kinds of rows.")
    sources, weights = zip(*train.mix or [(train, 1.0)], strict=True)
    parts = list(map(encode, sources))
    examples, sizes = concatenate_datasets(parts), list(map(len, parts))
    groups = column(examples, "group")
    if held_out is None:
        kept, held = split.hold_out(groups, column(examples, "stratum"))
        logger.info("Holding out %d of %d examples, none with a prompt that is trained on.", len(held), len(examples))
        firsts = np.cumsum([0, *(len(source.rows) for source in sources[:-1])]).repeat(sizes)
        held_examples = with_fields(take(examples, held), train, (firsts + column(examples, "row"))[held])
    else:
        kept, held_examples = np.arange(len(examples)), with_fields(encode(held_out), held_out)
        if shared := np.isin(column(held_examples, "group"), groups).sum():
            logger.warning("%s: %d held-out examples have a prompt that is also trained on.", held_out.name, shared)
    if train.mix:  # A weight of 1.25 uses every example once, and every fourth twice.
        uses = np.floor(np.repeat(weights, sizes)[kept].cumsum() + 0.5)
        kept = kept.repeat(np.diff(uses, prepend=0).astype(int))
        logger.info("With --train_weights, an epoch has %s examples.", f"{len(kept):,}")
    number, count = shard
    if count > len(kept):
        raise UserError(f"{train.name} has {len(kept)} examples to train on, too few for {count} shards.")
    return Corpus(take(examples, kept[number - 1 :: count]), held_examples)


def with_replay(corpus: Corpus, earlier: Sequence[Corpus], share: float) -> Corpus:
    """Add `share` times as many examples, drawn evenly from earlier stages.

    None has a new prompt, or a held-out one, unless its own stage both trained on it and held it out.
    """
    if not earlier:
        return corpus
    barred = column(corpus.train, "group")
    held_out = np.concatenate([column(stage.held_out, "group") for stage in (corpus, *earlier)])
    samples = []
    for stage in earlier:
        unseen = np.setdiff1d(held_out, column(stage.held_out, "group"))
        allowed = np.flatnonzero(~np.isin(column(stage.train, "group"), np.concatenate([barred, unseen])))
        chosen = np.random.RandomState(0).permutation(allowed)[: round(share * len(corpus.train) / len(earlier))]
        if len(chosen):
            samples.append(take(stage.train, chosen))
            barred = np.concatenate([barred, column(samples[-1], "group")])
    train = concatenate_datasets([corpus.train, *samples])
    logger.info("Replaying %d examples of earlier stages.", len(train) - len(corpus.train))
    return dataclasses.replace(corpus, train=train, replayed=len(train) - len(corpus.train))
