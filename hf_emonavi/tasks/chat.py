"""Chats and texts, learned by a causal language model."""

import itertools
import logging

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import has_reasoning
from hf_emonavi.data.corpus import Corpus, build_corpus
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.data.template import Template, ensure_template, read_template

logger = logging.getLogger(__name__)


def chat_corpus(
    options: DataOptions,
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    chat: bool,
) -> Corpus:
    """Give the tokenizer the template that is saved with the result, and encode. `chat`: an earlier stage had chats."""
    settle_template(options, train, tokenizer, chat or (held_out is not None and held_out.kind() == "chat"))
    shard = options.shard_of()
    return build_corpus(train, held_out, tokenizer, max_length, shard=shard, last_turn_only=options.last_turn_only)


def settle_template(options: DataOptions, train: Source, tokenizer: PreTrainedTokenizerBase, chat: bool) -> None:
    if options.chat_template:
        tokenizer.chat_template = read_template(options.chat_template)
        if train.kind() == "chat" and (unknown := Template(tokenizer).unknown_markers()):
            logger.warning(
                "The template ends a reply with %s, which is no token of this model. It will spell it out.",
                unknown[0],
            )
    if chat or train.kind() == "chat":
        ensure_template(tokenizer)
    if any(map(has_reasoning, itertools.islice(train.each(), 1000))) and Template(tokenizer).thinks_only_if_asked():
        logger.info("Chats with reasoning are rendered with enable_thinking=True. Pass that at inference too.")
