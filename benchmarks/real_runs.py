"""One short real run of each task and recipe, for the table in docs/results/runs.md and the cards in model_cards/.

    python -m benchmarks.real_runs --data FOLDER [--cards model_cards] [NAME ...]

FOLDER holds oasst/, banking77/, e2e/ and gsm8k/, as docs/results/quality.md describes. The rows for pairs, several
labels and regression are derived from those sets by the code below. After each run, its card's example runs in a
process of its own.
"""

import argparse
import csv
import json
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hf_emonavi

CHAT, SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"
T5, ENCODER = "google-t5/t5-small", "sentence-transformers/paraphrase-MiniLM-L3-v2"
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


def best_and_worst(trees: list[Row]) -> list[Row]:
    asked = [fork for tree in trees for fork in forks(tree)]
    return [{"prompt": chat, "chosen": replies[:1], "rejected": replies[-1:]} for chat, replies in asked if replies[1:]]


def described(menus: list[Row]) -> list[Row]:
    return [{"prompt": row["mr"], "response": row["ref"]} for row in menus]


def tagged(menus: list[Row]) -> list[Row]:
    """Each description, with the attributes that it was written from."""
    return [{"text": row["ref"], "labels": re.findall(r"(?:^|, )([\w ]+)\[", row["mr"])} for row in menus]


def counted(menus: list[Row]) -> list[Row]:
    return [{"text": row["text"], "label": len(row["labels"])} for row in tagged(menus)]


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

    def split(make: Callable[[list[Row]], list[Row]], train: list[Row], held_out: list[Row]) -> Row:
        return {"data": make(train), "eval_file": make(held_out)}

    trees = [json.loads(line)["prompt"] for line in (data / "oasst/en_100_tree.jsonl").read_bytes().splitlines()]
    chats = [{"prompt": chat, "completion": replies[:1]} for tree in trees for chat, replies in forks(tree)]
    menus, other_menus = table(data / "e2e/train.csv", 400), table(data / "e2e/eval.csv", 100)
    # eval.csv has another mix of attributes, and no price at all. One description of each place keeps the parts apart.
    places = list({row["mr"]: row for row in table(data / "e2e/train.csv", 4672)}.values())
    questions, other_questions = table(data / "banking77/train.csv", 10_003), table(data / "banking77/test.csv", 400)
    sums = list(map(json.loads, (data / "gsm8k/train.jsonl").read_bytes().splitlines()[:200]))
    stages = [
        {"name": "menus", "train_file": saved("E2E", described(menus))},
        {"name": "sums", "train_file": saved("GSM8K", sums)},
    ]
    encoder = {"model": ENCODER, "method": "full", "per_device_train_batch_size": 32}
    chat = {"model": CHAT, "per_device_train_batch_size": 2, "max_length": 256}
    banking = {"data": saved("Banking77", questions), "eval_file": data / "banking77/test.csv"}
    return {
        "preference": {"model": SMALL, **split(best_and_worst, trees[:50], trees[75:]), "max_length": 160},
        "seq2seq": {"model": T5, **split(described, menus[:64], other_menus[:32])},
        "pairs": {**encoder, **split(same_intent, questions[:2000], other_questions), "num_train_epochs": 2},
        "multi-label": {**encoder, **split(tagged, places[:160], places[160:260])},
        "regression": {**encoder, **split(counted, places[:160], places[160:260]), "regression": True},
        "full-banking77": {**encoder, **banking, "max_steps": 160},
        "lora-oasst": {**chat, "data": saved("OpenAssistant", chats), "max_steps": 16},
        "layered-e2e-gsm8k": {**chat, "method": "layered", "stages": stages, "max_steps": 10},
    }


def run_the_cards_example(folder: Path) -> None:
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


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
        run_the_cards_example(run.path)
        if args.cards and name in CARDS:
            shutil.copyfile(run.path / "README.md", args.cards / f"{name}.md")


if __name__ == "__main__":
    main()
