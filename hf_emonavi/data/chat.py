"""Render a chat with the tokenizer's template, and find the replies in the result."""

import re
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.rows import Message, is_reply
from hf_emonavi.errors import UserError

Span = tuple[int, int]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
)
_MARK = "\ue000reply\ue001"


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give a tokenizer with no chat template the plain one: a prompt, a line break, the reply, EOS."""
    if not tokenizer.chat_template:
        adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE


class ChatFormat:
    """Works with any template, as it compares renderings and needs no `{% generation %}` markers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*added, tokenizer.eos_token}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)))

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """The text of a chat that ends with a reply, and the span of each reply with its end of turn."""
        text = self._apply(messages)
        replies = [self._find(messages, at, text) for at, message in enumerate(messages) if is_reply(message)]
        start, end = replies.pop()
        if special := self._special.search(text, end):
            closing = text[end : special.end()]
            text = text[: special.end()]
        else:  # The template never closes a reply with a token to stop at.
            closing = text[end:].rstrip()
            text = text[:end] + closing + self.tokenizer.eos_token
        spans = []
        for earlier_start, earlier_end in replies:
            if text.startswith(closing, earlier_end):
                earlier_end += len(closing)
            elif other := self._special.match(text, earlier_end):
                earlier_end = other.end()
            spans.append((earlier_start, earlier_end))
        return text, [*spans, (start, len(text))]

    def closing_token_id(self) -> int:
        """The token that ends a reply in training, and so the one at which to stop generating."""
        text, _ = self.render([Message(role="user", content="a"), Message(role="assistant", content="b")])
        return int(self.tokenizer(text, add_special_tokens=False)["input_ids"][-1])

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=add_generation_prompt
                )
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses this chat: {error}") from None

    def _find(self, messages: Sequence[Message], at: int, text: str) -> Span:
        """Whatever changes when reply `at` is replaced by a mark is that reply."""
        marked = [*messages[:at], Message(role="assistant", content=_MARK), *messages[at + 1 :]]
        before, *rest = self._apply(marked).split(_MARK)
        if len(rest) == 1 and text.endswith(rest[0]):
            if at and not text.startswith(before):
                # Templates for reasoning models move a part of the reply, so it starts where generation does.
                prompt = self._apply(messages[:at], add_generation_prompt=True)
                before = prompt if before.startswith(prompt) else before
            if text.startswith(before) and len(before) < len(text) - len(rest[0]):
                return len(before), len(text) - len(rest[0])
        raise UserError(f"cannot find the reply (message {at + 1}) in what the model's chat template makes of it.")
