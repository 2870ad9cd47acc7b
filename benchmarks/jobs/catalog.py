"""The jobs. Each is a model, a recipe, real rows to train and to test on, and the settings that the rival tries."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
CHAT, ENCODER, T5 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
)
FEW = 280


@dataclass(frozen=True)
class Job:
    kind: str  # "chat", "seq2seq", "classes" or "entities"
    model: str
    recipe: str
    measure: str
    rows: Callable[[Path], tuple[Rows, Rows]]  # From the folder of the data sets: to train on, and to test on.
    sweep: tuple[tuple[float, int], ...]  # The rival's learning rates and batches, the likeliest first.
    development: bool = False  # Defaults were chosen on it.
    template: str | None = None  # For both sides, where the model's own has no place for tools.


def _read(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def _drawn(
    train: str, test: str, sizes: tuple[int | None, int | None], row: Callable[[dict[str, Any]], dict[str, Any]]
) -> Callable[[Path], tuple[Rows, Rows]]:
    def part(path: Path, size: int | None) -> Rows:
        rows = _read(path)
        return list(map(row, random.Random(1).sample(rows, size) if size else rows))

    return lambda data: (part(data / train, sizes[0]), part(data / test, sizes[1]))


def _chat(prompt: str, reply: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}


def _sentences(path: Path) -> Rows:
    rows: Rows = [{"tokens": [], "tags": []}]
    for line in path.read_text(encoding="utf-8").split("\n"):
        if line.strip():
            token, tag = line.split("\t")
            rows[-1]["tokens"].append(token)
            rows[-1]["tags"].append(tag)
        elif rows[-1]["tokens"]:
            rows.append({"tokens": [], "tags": []})
    return [row for row in rows if row["tokens"]]


def _with_arguments_as_objects(row: dict[str, Any]) -> dict[str, Any]:
    """As chat templates expect them."""
    for message in row["messages"]:
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls") or []:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"messages": row["messages"], "tools": row["tools"]}


BANKING = "banking77/train.csv", "banking77/test.csv"
DOLLY = "dolly/train.jsonl", "dolly/test.jsonl"
E2E = "e2e/train.csv", "e2e/eval.csv"
LORA = ((1e-3, 16), (5e-4, 16), (2e-3, 16), (1e-3, 8))

JOBS = {
    "short-answers": Job(
        *("chat", CHAT, "lora", "exact match"),
        _drawn(*BANKING, (2000, 400), lambda row: _chat(row["text"], row["category"].replace("_", " "))),
        LORA,
        development=True,
    ),
    "intents": Job(
        *("classes", ENCODER, "full", "accuracy"),
        _drawn(*BANKING, (None, None), lambda row: {"text": row["text"], "label": row["category"]}),
        ((2e-4, 32), (1e-4, 32), (2e-4, 64)),
        development=True,
    ),
    "topics": Job(
        *("classes", ENCODER, "full", "accuracy"),
        _drawn(*DOLLY, (FEW, None), lambda row: {"text": row["instruction"], "label": row["category"]}),
        ((2e-4, 16), (1e-4, 16), (4e-4, 16), (2e-4, 8)),
        development=True,
    ),
    "entities": Job(
        *("entities", ENCODER, "full", "entity F1"),
        lambda data: (_sentences(data / "wnut17/train.conll"), _sentences(data / "wnut17/dev.conll")),
        ((2e-4, 32), (1e-4, 16), (4e-4, 32)),
    ),
    "seq2seq": Job(
        *("seq2seq", T5, "full", "exact match"),
        _drawn(*E2E, (FEW, 200), lambda row: {"prompt": row["ref"], "response": row["mr"]}),
        ((1e-3, 8), (2e-3, 8), (5e-4, 8)),
    ),
    "structured": Job(
        *("chat", CHAT, "lora", "exact match"),
        _drawn(*E2E, (2000, 200), lambda row: _chat(row["ref"], row["mr"])),
        LORA,
    ),
    "tool-calls": Job(
        *("chat", CHAT, "lora", "exact match"),
        _drawn("taskmaster/train.jsonl", "taskmaster/test.jsonl", (FEW, 30), _with_arguments_as_objects),
        ((1e-3, 4), (5e-4, 4), (2e-3, 4)),
        template="Qwen/Qwen2.5-0.5B-Instruct",
    ),
    "open-chat": Job(
        *("chat", CHAT, "lora", "loss"),
        _drawn(*DOLLY, (FEW, 100), lambda row: _chat(f"{row['instruction']}\n\n{row['input']}".strip(), row["output"])),
        ((3e-4, 8), (1e-4, 8), (1e-3, 8)),
    ),
}
