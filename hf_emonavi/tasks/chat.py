"""Chats and texts, learned by a causal language model."""

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import ensure_template
from hf_emonavi.data.corpus import Corpus, Source, build_corpus
from hf_emonavi.data.options import DataOptions


def chat_corpus(
    options: DataOptions,
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    chat: bool,
) -> Corpus:
    """Give the tokenizer the template that is saved with the result, and encode. `chat`: an earlier stage had chats."""
    if chat or "chat" in (train.kind(), held_out and held_out.kind()):
        ensure_template(tokenizer)
    return build_corpus(train, held_out, tokenizer, max_length, shard=options.shard_of())
