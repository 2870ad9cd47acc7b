"""The public data sets as pairs of texts, and those pairs as a model's inputs."""

from __future__ import annotations

import csv
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.quality.cases import Case

Pair = tuple[str, str]
Row = dict[str, Any]

IGNORED = -100
UNRELATED_LENGTH = 96  # tokens
MASK_EVERY = 7  # tokens, near the 15% of BERT's pre-training

_LAYOUTS = {
    "gsm8k": ("gsm8k/train.jsonl", "gsm8k/test.jsonl", "question", "answer"),
    "e2e": ("e2e/train.csv", "e2e/eval.csv", "mr", "ref"),
    "e2e-family": ("e2e/train.csv", "e2e/eval.csv", "ref", "mr"),
    "banking77": ("banking77/train.csv", "banking77/test.csv", "text", "category"),
    "banking77-reversed": ("banking77/train.csv", "banking77/test.csv", "category", "text"),
}


@dataclass(frozen=True)
class Corpus:
    train: list[Row]
    held_out: list[Row]
    unrelated: list[Row]
    classes: int  # that a label can take


def read_pairs(folder: Path, name: str) -> tuple[list[Pair], list[Pair]]:
    """Training and held-out pairs, in one fixed shuffled order, since the files are grouped by input or label."""
    *files, source, target = _LAYOUTS[name]
    parts = []
    for file in files:
        with (folder / file).open(encoding="utf-8", newline="") as lines:
            records = csv.DictReader(lines) if file.endswith(".csv") else map(json.loads, lines)
            pairs = [(record[source], record[target]) for record in records]
        if name == "e2e-family":  # yes, no or not said
            pairs = [(text, "".join(re.findall(r"familyFriendly\[(\w+)", facts))) for text, facts in pairs]
        parts.append(random.Random(0).sample(pairs, len(pairs)))
    return parts[0], parts[1]


def _messages(message: dict[str, Any]) -> Iterator[str]:
    yield message["text"]
    for reply in message["replies"]:
        yield from _messages(reply)


def unrelated_rows(folder: Path, case: Case, tokenizer: Any) -> list[Row]:
    """OpenAssistant messages, posed as the model's own pre-training task."""
    with (folder / "oasst" / "en_100_tree.jsonl").open(encoding="utf-8") as lines:
        texts = [text for line in lines for text in _messages(json.loads(line)["prompt"]) if len(text.split()) >= 30]
    chosen = random.Random(0).sample(texts, min(case.unrelated_rows, len(texts)))
    encoded = tokenizer(chosen, truncation=True, max_length=UNRELATED_LENGTH)["input_ids"]
    return [_pretraining_row(ids, case.kind, tokenizer) for ids in encoded]


def _pretraining_row(ids: list[int], kind: str, tokenizer: Any) -> Row:
    if kind == "causal":
        return {"input_ids": ids, "labels": ids}
    hidden = range(MASK_EVERY // 2, len(ids) - 1, MASK_EVERY)
    inputs = list(ids)
    if kind == "classifier":
        for at in hidden:
            inputs[at] = tokenizer.mask_token_id
        return {"input_ids": inputs, "labels": [token if at in hidden else IGNORED for at, token in enumerate(ids)]}
    labels = []
    for number, at in enumerate(hidden):
        inputs[at] = tokenizer.convert_tokens_to_ids(f"<extra_id_{number}>")
        labels += [inputs[at], ids[at]]
    return {"input_ids": inputs, "labels": labels}


def load(folder: Path, case: Case, tokenizer: Any) -> Corpus:
    train, held_out = read_pairs(folder, case.data)
    if len(train) < case.rows:
        raise ValueError(f"{case.name} needs {case.rows} rows of {case.data}, and {folder} has {len(train)}.")
    names = sorted({target for _, target in train})

    def encode(pair: Pair) -> Row:
        source, target = pair
        cut = {"truncation": True, "max_length": case.max_length}
        if case.kind == "classifier":
            return {"input_ids": tokenizer(source, **cut)["input_ids"], "labels": names.index(target)}
        if case.kind == "seq2seq":
            return {"input_ids": tokenizer(source, **cut)["input_ids"], "labels": tokenizer(target, **cut)["input_ids"]}
        prompt = tokenizer(source + "\n")["input_ids"]
        response = [*tokenizer(target)["input_ids"], tokenizer.eos_token_id]
        labels = [IGNORED] * len(prompt) + response
        return {"input_ids": (prompt + response)[: case.max_length], "labels": labels[: case.max_length]}

    return Corpus(
        [encode(pair) for pair in train[: case.rows]],
        [encode(pair) for pair in held_out[: case.held_out_rows]],
        unrelated_rows(folder, case, tokenizer) if case.unrelated_rows else [],
        len(names) if case.kind == "classifier" else len(tokenizer),
    )
