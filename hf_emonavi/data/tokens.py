"""Turn chats and texts into tokens, with a label on each token that is to be learned."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import ChatFormat, Turn
from hf_emonavi.data.digests import digest
from hf_emonavi.data.messages import is_reply
from hf_emonavi.data.rows import Row
from hf_emonavi.errors import UserError

IGNORED = -100
SHOWN_CHARS = 2000  # Of a prompt, where a report shows it.

Example = dict[str, Any]
"""A row's tokens, or a part of them. `examples.py` lists the keys."""


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Changes whenever the tokenizer would give other tokens."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # Set per call.
    return digest([backend, tokenizer.chat_template, tokenizer.special_tokens_map])


def length_limit(config: Any, tokenizer: PreTrainedTokenizerBase, asked: int | None, default: int) -> int:
    """The most tokens in an example."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if limit - 2 == tokenizer.model_max_length:  # RoBERTa's first two positions are not for tokens.
        limit -= 2
    if asked is None:
        return min(default, limit) if limit > 0 else default
    if 0 < limit < asked:
        raise UserError(f"--max_length {asked} is above the model's limit of {limit} tokens.")
    return asked


def group_of(*texts: str) -> int:
    """The same for prompts that differ only in letter case or spacing."""
    return int(digest([" ".join(texts).casefold().split()]), 16) >> 1


def shown(prompt: str) -> str:
    return prompt if len(prompt) <= SHOWN_CHARS else f"…{prompt[-SHOWN_CHARS:]}"


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    last_turn_only: bool = False

    @property
    def limit(self) -> str:
        return f"--max_length {self.max_length}"

    @functools.cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.last_turn_only)

    def within(self, **texts: Any) -> tuple[Any, int]:
        """The tokenizer's output, cut so as to keep its closing token, and its length before the cut."""
        encoded = self.tokenizer(**texts, verbose=False)
        if (needs := len(encoded["input_ids"])) > self.max_length:
            encoded = self.tokenizer(**texts, truncation=True, max_length=self.max_length)
            self.tokenizer.backend_tokenizer.no_truncation()  # It would be saved with the tokenizer.
        return encoded, needs

    def chat(self, row: Row) -> list[Example]:
        """The replies are learned. A chat is several examples if its template rewrites history."""
        messages, turns = row["messages"], self._format.turns(row)
        group = group_of(next((one for one in messages if one["role"] == "user"), messages[0])["content"])
        asked = [shown(messages[at - 1]["content"]) for at, message in enumerate(messages) if is_reply(message)]
        asked = asked[len(asked) - len(turns) :]
        sequences, examples = list(self._sequences(turns)), []
        needs = max((len(ids) for ids, _, _ in sequences), default=0)
        for ids, labels, replies in sequences:
            if set(labels[: self.max_length]) != {IGNORED}:
                example = {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length], "group": group}
                examples.append(example | {"asked": asked[:replies], "needs": needs})
            asked = asked[replies:]
        return examples or [{"skipped": f"{self.limit} cuts off the whole response", "needs": needs}] * bool(sequences)

    def _sequences(self, turns: Sequence[Turn]) -> Iterator[tuple[list[int], list[int], int]]:
        """Tokens, labels and a count of replies. Turns share a sequence while each prompt begins with all before it."""
        ids: list[int] = []
        labels: list[int] = []
        replies, text, marker = 0, "", ""  # What `ids` spell, and the marker at their end if more may follow.
        for prompt, reply in turns:
            if not (marker and prompt.startswith(text)):
                if ids:
                    yield ids, labels, replies
                ids, labels, replies, text, marker = [], [], 0, "", ""
            asked, both = self._ids([prompt[len(text) :], prompt[len(text) :] + reply], marker)
            # A token may span the end of the prompt, but at inference the prompt is tokenized alone.
            clean = both[: len(asked)] == asked
            answered = both[len(asked) :] if clean else self._ids([reply], str(self.tokenizer.eos_token))[0]
            ids += asked + answered
            labels += [IGNORED] * len(asked) + answered
            labels[0] = IGNORED
            replies, text = replies + 1, prompt + reply
            marker = next((end for end in self._format.template.markers if clean and reply.endswith(end)), "")
        if ids:
            yield ids, labels, replies

    def _ids(self, texts: list[str], after: str) -> list[list[int]]:
        """The tokens of texts that follow a marker, if any: tokenizing starts afresh at each."""
        marked = [after + text for text in texts]
        encoded = self.tokenizer(marked, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids[1 if after else 0 :] for ids in encoded["input_ids"]]

    def text(self, text: str) -> list[Example]:
        """All of it is learned, in pieces if it is long. Nothing predicts a piece's first token, so pieces overlap."""
        ids, group = self.tokenizer(text, verbose=False)["input_ids"], group_of(text)
        if ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        pieces = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, self.max_length - 1)]
        remark = f"split into pieces of {self.limit}" * (len(pieces) > 1)
        return [
            {"input_ids": piece, "labels": [IGNORED, *piece[1:]], "group": group_of(f"{group} {at}"), "remark": remark}
            for at, piece in enumerate(pieces)
        ]


def decoded_pieces(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> Iterator[tuple[str, bool]]:
    """The text of each stretch of tokens, and whether it is trained.

    Each is decoded with all before it, as some tokenizers drop a space at the start of a text.
    """
    end = shown = 0
    for trained, stretch in itertools.groupby(label != IGNORED for label in labels):
        end += len(list(stretch))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        yield text[shown:], trained
        shown = len(text)
