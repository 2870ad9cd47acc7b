"""The chat template that a run trains with."""

import itertools
import logging

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import has_reasoning
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.data.template import Template, ensure_template, read_template

logger = logging.getLogger(__name__)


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
