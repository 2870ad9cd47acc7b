"""Turn rows into tokens and labels, and account for every row that is cut or left out."""

import bisect
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.digests import code_digest, digest
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.rows import Row
from hf_emonavi.errors import UserError

IGNORED = -100
# What became of a row. "continued" is a later piece of one that was "split"; the last two are left out.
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

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, labels: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.label_ids = {label: number for number, label in enumerate(labels)}

    @functools.cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def encode(self, row: Row) -> Iterator[dict[str, Any]]:
        """The examples of one row: one for a chat, and as many as it takes for a text."""
        if row["messages"]:
            yield self._encode_chat(row)
        elif row["label"]:
            yield self._encode_labelled(row["text"], row["label"])
        elif row["text"]:
            yield from self._encode_text(row["text"])
        else:
            yield _example([], [], 0, "empty", 0)

    def _encode_chat(self, row: Row) -> dict[str, Any]:
        text, spans = self._chat.render(row["messages"])
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = encoded["input_ids"]
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        labels = [IGNORED] * len(ids)
        for start, end in spans:
            first, last = max(1, bisect.bisect_right(ends, start)), bisect.bisect_left(starts, end)
            labels[first:last] = ids[first:last]
        prompt = next((message for message in row["messages"] if message["role"] == "user"), row["messages"][0])
        group = _group(prompt["content"])
        labels = labels[: self.max_length]
        if all(label == IGNORED for label in labels):
            return _example([], [], group, "lost", len(ids))
        return _example(ids[: self.max_length], labels, group, "cut" if len(ids) > len(labels) else "whole", len(ids))

    def _encode_labelled(self, text: str, label: str) -> dict[str, Any]:
        if label not in self.label_ids:
            raise UserError(f"the label {listed([label])} is not among those trained: {listed(list(self.label_ids))}.")
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        needs = len(ids)
        if needs > self.max_length:  # The tokenizer keeps its closing token, which a plain cut would drop.
            ids = self.tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"]
            self.tokenizer.backend_tokenizer.no_truncation()
        fate = "empty" if not ids else "cut" if needs > len(ids) else "whole"
        return _example(ids, [self.label_ids[label]], _group(text), fate, needs)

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
    """Encode all rows, with a progress bar and a cache."""

    def encode_batch(batch: dict[str, list[Any]], indices: list[int]) -> dict[str, list[Any]]:
        examples: list[dict[str, Any]] = []
        for at, messages, text, label in zip(indices, batch["messages"], batch["text"], batch["label"], strict=True):
            try:
                examples.extend(encoder.encode(Row(messages=messages, text=text, label=label)))
            except UserError as error:
                raise UserError(f"{source}, row {at + 1}: {error}") from None
        return {name: [example[name] for example in examples] for name in FEATURES}

    settings = [tokenizer_digest(encoder.tokenizer), encoder.max_length, encoder.label_ids, code_digest()]
    encoded = rows.map(
        encode_batch,
        batched=True,
        batch_size=100,
        with_indices=True,
        remove_columns=rows.column_names,
        features=FEATURES,
        new_fingerprint=digest([rows._fingerprint, *settings]),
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
