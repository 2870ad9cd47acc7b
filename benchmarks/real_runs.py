"""One short real run of each task and recipe, for the table in docs/results/runs.md and the cards in model_cards/.

    python -m benchmarks.real_runs --data FOLDER [--cards model_cards] [NAME ...]

FOLDER holds oasst/, banking77/, e2e/ and gsm8k/, as docs/results/quality.md describes. The rows for pairs, several
labels and regression are derived from those sets by the code below.
"""

import argparse
import csv
import json
import random
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hf_emonavi

CAUSAL, ENCODER = "EleutherAI/pythia-14m", "sentence-transformers/paraphrase-MiniLM-L3-v2"
CARDS = ("lora-oasst", "full-banking77", "layered-e2e-gsm8k")
Row = dict[str, Any]


def forks(message: Row, before: tuple[Row, ...] = ()) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each user message of an OpenAssistant tree, as a chat, with its ranked replies from the best down."""
    path = (*before, {"role": message["role"], "content": message["text"]})
    ranked = sorted((reply for reply in message["replies"] if "rank" in reply), key=lambda reply: reply["rank"])
    if ranked and message["role"] == "prompter":
        yield list(path), [{"role": "assistant", "content": reply["text"]} for reply in ranked]
    for reply in message["replies"]:
        yield from forks(reply, path)


def table(path: Path, count: int) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return random.Random(0).sample(list(csv.DictReader(file)), count)


def same_intent(rows: list[Row]) -> list[Row]:
    """Pairs of questions, half of which have the same intent."""
    draw, pairs = random.Random(0), []
    for number, row in enumerate(rows):
        same = number % 2 == 0
        if others := [one for one in rows if one is not row and (one["category"] == row["category"]) == same]:
            pairs.append(
                {"text": row["text"], "text_pair": draw.choice(others)["text"], "label": "same" if same else "other"}
            )
    return pairs


def runs(data: Path, folder: Path) -> dict[str, Row]:
    def saved(name: str, rows: list[Row]) -> Path:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return folder / f"{name}.jsonl"

    trees = map(json.loads, (data / "oasst/en_100_tree.jsonl").read_bytes().splitlines())
    asked = [fork for tree in trees for fork in forks(tree["prompt"])]
    chats = saved("OpenAssistant", [{"prompt": chat, "completion": replies[:1]} for chat, replies in asked])
    pairs = [
        {"prompt": chat, "chosen": replies[:1], "rejected": replies[-1:]} for chat, replies in asked if replies[1:]
    ]
    menus = table(data / "e2e/train.csv", 1000)
    e2e = saved("E2E", [{"prompt": row["mr"], "response": row["ref"]} for row in menus[:400]])
    sums = saved("GSM8K", list(map(json.loads, (data / "gsm8k/train.jsonl").read_bytes().splitlines()[:200])))
    tagged = [{"text": row["ref"], "labels": re.findall(r"(?:^|, )([\w ]+)\[", row["mr"])} for row in menus]
    counted = [{"text": row["text"], "label": len(row["labels"])} for row in tagged]
    banking = saved("Banking77", table(data / "banking77/train.csv", 10_003))
    small = {"per_device_train_batch_size": 2, "max_length": 192}
    encoder = {"model": ENCODER, "method": "full", "per_device_train_batch_size": 32}
    stages = [{"name": "menus", "train_file": e2e}, {"name": "sums", "train_file": sums}]
    return {
        "full-banking77": {**encoder, "data": banking, "eval_file": data / "banking77/test.csv", "max_steps": 200},
        "multi-label": {**encoder, "data": tagged, "max_steps": 40},
        "regression": {**encoder, "data": counted, "regression": True, "max_steps": 40},
        "pairs": {
            **encoder,
            "data": same_intent(table(data / "banking77/train.csv", 2000)),
            "max_steps": 30,
            "bf16": False,
        },
        "seq2seq": {"model": "google-t5/t5-small", "data": e2e, "max_steps": 10, "bf16": False, "eval_answers": 0},
        "preference": {"model": CAUSAL, "data": pairs, "max_steps": 30, **small},
        "lora-oasst": {"model": CAUSAL, "data": chats, "max_steps": 30, **small},
        "layered-e2e-gsm8k": {"model": CAUSAL, "method": "layered", "stages": stages, "max_steps": 20, **small},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/real_runs"))
    parser.add_argument("--cards", type=Path, help="a folder to copy the cards into")
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    known = runs(args.data, args.output_dir)
    for name in args.names or known:
        run = hf_emonavi.finetune(**known[name], output_dir=args.output_dir / name)
        print(name, json.dumps(run.metrics), flush=True)
        if args.cards and name in CARDS:
            shutil.copyfile(run.path / "README.md", args.cards / f"{name}.md")


if __name__ == "__main__":
    main()
