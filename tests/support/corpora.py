"""Examples made as a run makes them, with no model."""

from transformers import LlamaConfig

from hf_emonavi.data.batches import Padding
from hf_emonavi.data.corpus import read_sources, split_corpus
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.split import Split
from hf_emonavi.tasks.causal import Causal


def corpus_of(tokenizer, task=Causal(), **flags):  # noqa: B008
    options = DataOptions(**flags)
    train, held_out = read_sources(options)
    encoder = task.encoder(LlamaConfig(), tokenizer, options, train, False)
    return split_corpus(train, held_out, lambda rows: task.examples(rows, encoder), Split(), (1, 1))


def padded(examples, pad=0):
    return Causal().collate(list(examples), Padding(pad))
