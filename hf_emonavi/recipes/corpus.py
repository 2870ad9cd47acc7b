"""The training and held-out examples of a run."""

import logging
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import ensure_template
from hf_emonavi.data.digests import digest
from hf_emonavi.data.rows import Columns
from hf_emonavi.data.sources import load_file, load_split, load_splits
from hf_emonavi.data.split import hold_out
from hf_emonavi.data.tokens import Encoder, take, tokenize
from hf_emonavi.recipes.options import Options

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The rows of one file or split."""

    name: str
    rows: Dataset

    def identity(self) -> str:
        """The same for the same rows, whatever the file's name, format or line ends."""
        return f"{len(self.rows)} rows with digest {digest(self.rows)}"

    def is_chat(self) -> bool:
        return bool(next((row["messages"] for row in self.rows if row["messages"] or row["text"]), False))


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    held_out: Dataset


def read_sources(options: Options) -> tuple[Source, Source | None]:
    """The training rows, and the held-out rows if the user has any."""
    columns = Columns(options.prompt_column, options.response_column, options.text_column)

    def from_file(name: str) -> Source:
        return Source(name, load_file(Path(name).expanduser(), columns, options.separator))

    held_out = None if options.eval_file is None else from_file(options.eval_file)
    if options.train_file is not None:
        return from_file(options.train_file), held_out

    name = str(options.dataset_name)
    splits = load_splits(name, options.dataset_config)

    def from_split(split: str) -> Source:
        return Source(f"{name} ({split})", load_split(splits, split, name, columns))

    usual = "validation" in splits and options.dataset_train_split != "validation"
    if held_out is None and (options.dataset_eval_split or usual):
        held_out = from_split(options.dataset_eval_split or "validation")
    return from_split(options.dataset_train_split), held_out


def build_corpus(train: Source, held_out: Source | None, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Corpus:
    """Tokenize the rows, say what became of them, and hold some out if the user did not."""
    if train.is_chat() or (held_out is not None and held_out.is_chat()):
        ensure_template(tokenizer)
    encoder = Encoder(tokenizer, max_length)

    def encode(source: Source) -> Dataset:
        examples = tokenize(source.rows, encoder, source.name)
        logger.info("%s: %s.", source.name, examples.summary)
        return examples.dataset

    examples = encode(train)
    if held_out is None:
        kept, held = hold_out(examples["group"][:])
        logger.info("Holding out %d of %d examples, none with a prompt that is trained on.", len(held), len(examples))
        return Corpus(take(examples, kept), take(examples, held))
    corpus = Corpus(examples, encode(held_out))
    trained = set(examples["group"][:])
    if shared := sum(group in trained for group in corpus.held_out["group"][:]):
        logger.warning("%s: %d held-out examples have a prompt that is also trained on.", held_out.name, shared)
    return corpus
