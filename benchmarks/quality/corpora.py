"""The public data sets as rows to train on, to choose by and to score. Related rows stay in one of the three."""

from __future__ import annotations

import csv
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

# A text and its target; a chat's turns; a prompt with a chosen and a rejected reply; or words and their tags.
Row = tuple[Any, ...]

LONGEST_TOOL_TEXT, LONGEST_PROMPT = 130, 260  # characters


class Parts(NamedTuple):
    train: list[Row]
    validation: list[Row]
    test: list[Row]

    def map(self, change: Callable[[list[Row]], list[Row]]) -> Parts:
        return Parts(*map(change, self))


def _records(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


def _shuffled(rows: list[Any]) -> list[Any]:
    return random.Random(0).sample(rows, len(rows))


def _parts(train: list[list[Row]], held_out: list[list[Row]]) -> Parts:
    """From groups of related rows. Training keeps whole groups; the other two take from each group in turn."""
    held_out, third = _shuffled(held_out), len(held_out) // 3
    validation, test = (
        [row for rows in itertools.zip_longest(*groups) for row in rows if row]
        for groups in (held_out[:third], held_out[third:])
    )
    return Parts([row for group in _shuffled(train) for row in group], validation, test)


def _table(folder: Path, files: tuple[str, str], source: str, target: str) -> Parts:
    def groups(file: str) -> list[list[Row]]:
        by_source: dict[str, list[Row]] = {}
        for record in _records(folder / file):
            by_source.setdefault(record[source], []).append((record[source].strip(), record[target].strip()))
        return list(by_source.values())

    return _parts(*map(groups, files))


def gsm8k(folder: Path) -> Parts:
    return _table(folder, ("gsm8k/train.jsonl", "gsm8k/test.jsonl"), "question", "answer")


def banking77(folder: Path) -> Parts:
    return _table(folder, ("banking77/train.csv", "banking77/test.csv"), "text", "category")


def e2e_related(folder: Path) -> Parts:
    """Every reference of each input: 8 or so."""
    return _table(folder, ("e2e/train.csv", "e2e/eval.csv"), "mr", "ref")


def e2e(folder: Path) -> Parts:
    """One reference for each input."""
    parts = e2e_related(folder)
    return parts._replace(train=list(dict(parts.train).items()))


def _e2e_facts(folder: Path, read: Callable[[str], Any]) -> Parts:
    return e2e_related(folder).map(lambda rows: _shuffled([(text, read(facts)) for facts, text in rows]))


def _reversed(rows: list[Row]) -> list[Row]:
    return [(target, source) for source, target in rows]


def _fact(facts: str, name: str) -> str:
    return found[1] if (found := re.search(rf"{name}\[(.*?)\]", facts)) else "unknown"


def _extracted(facts: str) -> str:
    return "; ".join(_fact(facts, name) for name in ("name", "near"))


def dolly(folder: Path) -> Parts:
    """Instructions that come with no passage."""

    def rows(file: str) -> list[list[Row]]:
        records = _records(folder / f"dolly/{file}.jsonl")
        return [[(row["instruction"].strip(), row["output"].strip())] for row in records if not row["input"]]

    return _parts(rows("train"), rows("test"))


def pandalm(folder: Path) -> Parts:
    """Pairs of replies that people judged."""

    def groups(file: str) -> list[list[Row]]:
        by_prompt: dict[str, list[Row]] = {}
        for row in _records(folder / f"pandalm-pairs/{file}.jsonl"):
            if len(row["prompt"]) <= LONGEST_PROMPT:
                by_prompt.setdefault(row["prompt"], []).append((row["prompt"], row["chosen"], row["rejected"]))
        return list(by_prompt.values())

    parts = _parts(groups("train"), groups("test"))
    return parts._replace(train=_shuffled(parts.train))


def _rare(folder: Path, intents: str) -> Parts:
    return banking77(folder).map(lambda rows: [(text, str(bool(re.search(intents, name)))) for text, name in rows])


def taskmaster(folder: Path) -> Parts:
    """Each tool call as text, after the message before it."""

    def calls(record: dict[str, Any]) -> list[Row]:
        rows = [
            (before["content"].strip(), "{name}({arguments})".format(**message["tool_calls"][0]["function"]))
            for before, message in itertools.pairwise(record["messages"])
            if message.get("tool_calls") and before["content"]
        ]
        return _shuffled([row for row in rows if max(map(len, row)) <= LONGEST_TOOL_TEXT])

    parts = _parts(*(list(map(calls, _records(folder / f"taskmaster/{file}.jsonl"))) for file in ("train", "test")))
    return parts._replace(train=_shuffled(parts.train))


def _texts(message: dict[str, Any]) -> Iterator[str]:
    for reply in message["replies"]:
        yield reply["text"].strip()
        yield from _texts(reply)


def wnut17(folder: Path) -> Parts:
    def sentences(file: str) -> list[list[Row]]:
        lines = (line.split() for line in (folder / "wnut17" / file).read_text(encoding="utf-8").split("\n"))
        return [[tuple(zip(*words, strict=True))] for filled, words in itertools.groupby(lines, bool) if filled]

    return _parts(sentences("train.conll"), sentences("dev.conll"))


READERS: dict[str, Callable[[Path], Parts]] = {
    "gsm8k": gsm8k,
    "banking77": banking77,
    "banking77-questions": lambda folder: banking77(folder).map(_reversed),
    "banking77-transfers": lambda folder: _rare(folder, "^(cancel|declined|failed|pending)_transfer"),
    "e2e": e2e,
    "e2e-extraction": lambda folder: _e2e_facts(folder, _extracted),
    "e2e-area": lambda folder: _e2e_facts(folder, lambda facts: _fact(facts, "area")),
    "e2e-food": lambda folder: _e2e_facts(folder, lambda facts: _fact(facts, "food")),
    "e2e-facts": lambda folder: _e2e_facts(folder, lambda facts: float(facts.count("["))),
    "taskmaster": taskmaster,
    "dolly": dolly,
    "pandalm": pandalm,
    "wnut17": wnut17,
}


def unrelated_texts(folder: Path) -> list[str]:
    """Prose that no case trains on, on which to measure forgetting."""
    trees = _records(folder / "oasst/en_100_tree.jsonl")
    return _shuffled([text for tree in trees for text in _texts(tree["prompt"]) if len(text.split()) >= 50])
