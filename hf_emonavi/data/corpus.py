"""The training and held-out examples of a run."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from datasets import Dataset, concatenate_datasets
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.paths import find_parts
from hf_emonavi.data.sources import Source, load_source, mixed
from hf_emonavi.data.split import hold_out
from hf_emonavi.data.tokens import Encoder, column, take, tokenize
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    held_out: Dataset
    labels: list[str]
    replayed: int = 0  # How many of the training examples are from earlier stages.


def read_sources(options: DataOptions) -> tuple[Source, Source | None]:
    """The training rows, and the held-out rows if the user has any."""
    load = functools.partial(load_source, columns=options.columns(), separator=options.separator)
    train, held_out = find_parts(options, logger.warning)
    if options.train_weights is None:
        return load(train), load(held_out) if held_out else None
    alone = (dataclasses.replace(options, train_file=[name], train_weights=None) for name in options.train_file or [])
    sources = [load(find_parts(one, lambda note: None)[0]) for one in alone]
    return mixed(sources, options.train_weights), load(held_out) if held_out else None


def build_corpus(
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    labels: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
    last_turn_only: bool = False,
) -> Corpus:
    """Tokenize the rows, say what became of them, and hold some out if the user did not: the same in each shard."""
    encoder = Encoder(tokenizer, max_length, labels, last_turn_only)

    def encode(source: Source) -> Dataset:
        examples = tokenize(source.rows, encoder, source.name)
        logger.info("%s: %s.", source.name, examples.summary)
        return examples.dataset

    return split_corpus(train, held_out, encode, labels, shard)


def split_corpus(
    train: Source,
    held_out: Source | None,
    encode: Callable[[Source], Dataset],
    labels: Sequence[str],
    shard: tuple[int, int],
) -> Corpus:
    if held_out is not None and (held_out.kind() == "labelled") != (train.kind() == "labelled"):
        raise UserError(f"Of {train.name} and {held_out.name}, only one has labels.")
    if held_out is not None and len(kinds := {train.kind(), held_out.kind()}) > 1 and kinds != {"chat", "text"}:
        raise UserError(f"{train.name} and {held_out.name} have different kinds of rows.")
    parts = [(encode(source), weight) for source, weight in train.mix or [(train, 1.0)]]
    examples = concatenate_datasets([part for part, _ in parts]) if train.mix else parts[0][0]
    groups = column(examples, "group")
    if held_out is None:
        kept, held = hold_out(groups)
        logger.info("Holding out %d of %d examples, none with a prompt that is trained on.", len(held), len(examples))
        held_examples = take(examples, held)
    else:
        kept, held_examples = np.arange(len(examples)), encode(held_out)
        if shared := np.isin(column(held_examples, "group"), groups).sum():
            logger.warning("%s: %d held-out examples have a prompt that is also trained on.", held_out.name, shared)
    if train.mix:  # A weight of 1.25 uses every example once, and every fourth twice.
        weights = np.concatenate([np.full(len(part), weight) for part, weight in parts])[kept]
        kept = kept.repeat(np.diff(np.floor(weights.cumsum() + 0.5), prepend=0).astype(int))
        logger.info("With --train_weights, an epoch has %s examples.", f"{len(kept):,}")
    number, count = shard
    if count > len(kept):
        raise UserError(f"{train.name} has {len(kept)} examples to train on, too few for {count} shards.")
    return Corpus(take(examples, kept[number - 1 :: count]), held_examples, list(labels))


def with_replay(corpus: Corpus, earlier: Sequence[Corpus], share: float, seen: bool = True) -> Corpus:
    """Add `share` times as many examples, drawn evenly from earlier stages.

    None has a new prompt, or a held-out one. `seen` excepts those that their own stage both trained on and held out.
    """
    barred = column(corpus.train, "group")
    held_out = np.concatenate([column(stage.held_out, "group") for stage in (corpus, *earlier)])
    samples = []
    for stage in earlier:
        unseen = np.setdiff1d(held_out, column(stage.held_out, "group")) if seen else held_out
        allowed = np.flatnonzero(~np.isin(column(stage.train, "group"), np.concatenate([barred, unseen])))
        chosen = np.random.RandomState(0).permutation(allowed)[: round(share * len(corpus.train) / len(earlier))]
        if len(chosen):
            samples.append(take(stage.train, chosen))
            barred = np.concatenate([barred, column(samples[-1], "group")])
    train = concatenate_datasets([corpus.train, *samples])
    return dataclasses.replace(corpus, train=train, replayed=len(train) - len(corpus.train))
