"""Turn rows into tokens and labels, and account for every row that is cut or left out."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import ChatFormat, Turn
from hf_emonavi.data.digests import code_digest, digest
from hf_emonavi.data.labels import label_key
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.rows import Row
from hf_emonavi.errors import UserError

IGNORED = -100
# What became of a row. "continued" is any example of a row but its first; the last two are left out.
FATES = ("whole", "cut", "split", "continued", "lost", "empty")
FEATURES = Features(
    {
        "input_ids": List(Value("int32")),
        "labels": List(Value("int32")),
        "length": Value("int32"),
        "group": Value("int64"),  # Equal for examples with the same prompt.
        "fate": Value("int8"),
        "needs": Value("int32"),  # The max_length that would keep all of the row.
    }
)


@dataclass(frozen=True)
class Examples:
    """The usable examples of a source, and what became of its rows."""

    dataset: Dataset
    summary: str


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Changes whenever the tokenizer would give other tokens."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # Set per call.
    return digest([backend, tokenizer.chat_template, tokenizer.special_tokens_map])


class Encoder:
    """Encodes rows for one tokenizer and length limit, and for a classifier's `labels` if there are any."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        labels: Sequence[str] = (),
        last_turn_only: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.labels = list(labels)
        self.last_turn_only = last_turn_only
        # An exact spelling comes first, for a head that tells `Spam` from `spam`.
        self._label_ids = {spell(label): at for spell in (label_key, str) for at, label in enumerate(labels)}

    @functools.cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.last_turn_only)

    def encode(self, row: Row) -> Iterator[dict[str, Any]]:
        """The examples of one row: several if a text is long, or if a template rewrites a chat's history."""
        if row["messages"]:
            yield from self._encode_chat(row)
        elif row["label"]:
            yield self._encode_labelled(row["text"], row["label"])
        elif row["text"]:
            yield from self._encode_text(row["text"])
        else:
            yield _example([], [], 0, "empty", 0)

    def _encode_chat(self, row: Row) -> Iterator[dict[str, Any]]:
        messages = row["messages"]
        group = _group(next((message for message in messages if message["role"] == "user"), messages[0])["content"])
        sequences = list(self._sequences(self._chat.turns(row)))
        needs = max((len(ids) for ids, _ in sequences), default=0)
        cut = [(ids[: self.max_length], labels[: self.max_length]) for ids, labels in sequences]
        kept = [(ids, labels) for ids, labels in cut if labels.count(IGNORED) < len(labels)]
        if not kept:
            yield _example([], [], group, "lost" if sequences else "empty", needs)
        for number, (ids, labels) in enumerate(kept):
            fate = "continued" if number else "cut" if needs > self.max_length else "whole"
            yield _example(ids, labels, group, fate, needs)

    def _sequences(self, turns: Sequence[Turn]) -> Iterator[tuple[list[int], list[int]]]:
        """Tokens and labels. Turns share a sequence for as long as each prompt begins with all that came before."""
        ids: list[int] = []
        labels: list[int] = []
        text = marker = ""  # What `ids` spell, and the marker at their end if more may follow.
        for prompt, reply in turns:
            if not (marker and prompt.startswith(text)):
                if ids:
                    yield ids, labels
                ids, labels, text, marker = [], [], "", ""
            asked = self._ids(prompt[len(text) :], marker)
            both = self._ids(prompt[len(text) :] + reply, marker)
            # A token may span the end of the prompt, but at inference the prompt is tokenized alone.
            clean = both[: len(asked)] == asked
            answered = both[len(asked) :] if clean else self._ids(reply, str(self.tokenizer.eos_token))
            ids += asked + answered
            labels += [IGNORED] * len(asked) + answered
            labels[0] = IGNORED
            text = prompt + reply
            marker = next((end for end in self._chat.template.markers if clean and reply.endswith(end)), "")
        if ids:
            yield ids, labels

    def _ids(self, text: str, after: str) -> list[int]:
        """The tokens of a text that follows a marker, if any: tokenizing starts afresh at each."""
        ids = self.tokenizer(after + text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(ids["input_ids"][1 if after else 0 :])

    def _encode_labelled(self, text: str, label: str) -> dict[str, Any]:
        if (number := self._label_ids.get(label, self._label_ids.get(label_key(label)))) is None:
            raise UserError(f"the label {listed([label])} is not among those trained: {listed(self.labels)}.")
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        needs = len(ids)
        if needs > self.max_length:  # The tokenizer keeps its closing token, which a plain cut would drop.
            ids = self.tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"]
            self.tokenizer.backend_tokenizer.no_truncation()
        fate = "empty" if not ids else "cut" if needs > len(ids) else "whole"
        return _example(ids, [number], _group(text), fate, needs)

    def _encode_text(self, text: str) -> Iterator[dict[str, Any]]:
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        if ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        if len(ids) < 2:
            yield _example([], [], 0, "empty", 0)
        group = _group(text)
        # Nothing predicts a piece's first token, so it is the last token of the piece before.
        for number, start in enumerate(range(0, len(ids) - 1, self.max_length - 1)):
            piece = ids[start : start + self.max_length]
            fate = "continued" if number else "split" if len(ids) > self.max_length else "whole"
            yield _example(piece, [IGNORED, *piece[1:]], _group(f"{group} {number}"), fate, len(ids))


def tokenize(rows: Dataset, encoder: Encoder, source: str) -> Examples:
    """Encode all rows, as `sources.py` stores them, with a progress bar and a cache."""

    def encode_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        examples: list[dict[str, Any]] = []
        for row, where in zip(batch["row"], batch["where"], strict=True):
            try:
                examples.extend(encoder.encode(json.loads(row)))
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
        return {name: [example[name] for example in examples] for name in FEATURES}

    settings = [tokenizer_digest(encoder.tokenizer), encoder.max_length, encoder.labels, encoder.last_turn_only]
    encoded = rows.map(
        encode_batch,
        batched=True,
        batch_size=100,
        remove_columns=rows.column_names,
        features=FEATURES,
        new_fingerprint=digest([rows._fingerprint, code_digest(), *settings]),
        desc="Tokenizing",
    )
    fates = column(encoded, "fate")
    count = {fate: int((fates == number).sum()) for number, fate in enumerate(FATES)}
    limit = f"--max_length {encoder.max_length}"
    usable = np.flatnonzero(fates < FATES.index("lost"))
    if not len(usable) and count["lost"]:
        raise UserError(
            f"{source}: nothing to train on, as {limit} cuts off every response. "
            f"--max_length {column(encoded, 'needs').max()} would keep every row whole."
        )
    if not len(usable):
        raise UserError(f"{source}: nothing to train on, as every row has an empty prompt, response, text or label.")
    remarks = {
        "cut": f"cut at {limit}",
        "split": f"split into pieces of {limit}",
        "lost": f"left out, as {limit} cuts off the whole response",
        "empty": "left out, as the prompt, response, text or label is empty",
    }
    parts = [f"{len(rows):,} rows", *(f"{count[fate]:,} {remark}" for fate, remark in remarks.items() if count[fate])]
    if count["cut"] or count["lost"]:
        parts.append(f"--max_length {column(encoded, 'needs').max()} would keep every row whole")
    if count["continued"] and not count["split"]:
        parts.append(f"{len(usable):,} sequences, as the template renders a reply differently once it is history")
    return Examples(take(encoded.remove_columns(["fate", "needs"]), usable), "; ".join(parts))


def column(examples: Dataset, name: str) -> NDArray[Any]:
    """A column of numbers, with no Python object per example."""
    whole = examples.data.column(name).to_numpy()
    return whole if examples._indices is None else whole[examples._indices.column(0).to_numpy()]


def take(examples: Dataset, indices: Any) -> Dataset:
    """The examples at these indices."""
    return examples.select(indices, keep_in_memory=True)


def _example(ids: list[int], labels: list[int], group: int, fate: str, needs: int) -> dict[str, Any]:
    return dict(zip(FEATURES, (ids, labels, len(ids), group, FATES.index(fate), needs), strict=True))


def _group(prompt: str) -> int:
    """Prompts that differ only in letter case or spacing are the same prompt."""
    return int(digest([prompt.casefold().split()]), 16) >> 1
