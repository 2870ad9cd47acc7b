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

LONGEST_TOOL_TEXT = 130  # characters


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


def _pairs(rows: list[Row]) -> list[Row]:
    """A prompt's own reply is preferred to that of another prompt."""
    chance = random.Random(0)
    others = ([other for source, other in chance.sample(rows, min(len(rows), 32)) if source != row[0]] for row in rows)
    return [(*row, other[0]) for row, other in zip(rows, others, strict=True)]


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


def _paths(message: dict[str, Any]) -> Iterator[Row]:
    for rest in [path for reply in message["replies"] for path in _paths(reply)] or [()]:
        yield message["text"].strip(), *rest


def oasst_paths(folder: Path) -> Parts:
    """Every path of a tree that ends in a reply, so that rows share their openings."""
    trees = [list(_paths(record["prompt"])) for record in _records(folder / "oasst/en_100_tree.jsonl")]
    trees = [[path for path in paths if len(path) % 2 == 0] for paths in trees]
    first_replies = [list(dict.fromkeys(path[:2] for path in paths if len(path[0]) < 300)) for paths in trees[70:]]
    return _parts(trees[:70], first_replies)


def wnut17(folder: Path) -> Parts:
    def sentences(file: str) -> list[list[Row]]:
        lines = (line.split() for line in (folder / "wnut17" / file).read_text(encoding="utf-8").split("\n"))
        return [[tuple(zip(*words, strict=True))] for filled, words in itertools.groupby(lines, bool) if filled]

    return _parts(sentences("train.conll"), sentences("dev.conll"))


READERS: dict[str, Callable[[Path], Parts]] = {
    "gsm8k": gsm8k,
    "gsm8k-steps": lambda folder: gsm8k(folder).map(lambda rows: [(q, float(a.count("\n"))) for q, a in rows]),
    "banking77": banking77,
    "banking77-questions": lambda folder: banking77(folder).map(_reversed),
    "banking77-pairs": lambda folder: banking77(folder).map(_reversed).map(_pairs),
    "banking77-cards": lambda folder: _rare(folder, "^card_(arrival|delivery|linking|not_working)"),
    "banking77-cash": lambda folder: _rare(folder, "cash_withdrawal"),
    "banking77-transfers": lambda folder: _rare(folder, "^(cancel|declined|failed|pending)_transfer"),
    "e2e": e2e,
    "e2e-related": e2e_related,
    "e2e-pairs": lambda folder: e2e(folder).map(_pairs),
    "e2e-family": lambda folder: _e2e_facts(folder, lambda facts: str(re.findall(r"familyFriendly\[(\w+)", facts))),
    "e2e-area": lambda folder: _e2e_facts(folder, lambda facts: str(re.findall(r"area\[(\w+)", facts))),
    "e2e-facts": lambda folder: _e2e_facts(folder, lambda facts: float(facts.count("["))),
    "taskmaster": taskmaster,
    "oasst-paths": oasst_paths,
    "wnut17": wnut17,
}


def unrelated_texts(folder: Path, data: str) -> list[str]:
    """Prose of another kind than the case's, on which to measure forgetting."""
    if data.startswith("oasst"):
        return [question for question, _ in gsm8k(folder).test]
    replies = dict.fromkeys(path[1] for path in oasst_paths(folder).train)
    return _shuffled([text for text in replies if len(text.split()) >= 50])
