"""The recipes at their defaults beside TRL's SFTTrainer: tokens per second, and the time to its held-out loss.

    python -m benchmarks.recipe_speed --data FOLDER --rows short
    python -m benchmarks.recipe_speed --data FOLDER --rows short --rates 1e-3 2e-3 4e-3

FOLDER holds e2e/, gsm8k/, oasst/, wnut17/ and banking77/ as their authors publish them. For classes the rival is the
stock Trainer. `race.py` has the method.
"""

import argparse
import csv
import functools
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import race
from benchmarks.race import MAX_LENGTH, WARM_UP, Course, Pair, Runner

OURS = "The recipe"
RIVALS: dict[str, dict[str, Any]] = {
    "grouped": {"train_sampling_strategy": "group_by_length"},
    "padding_free": {"padding_free": True, "max_length": None},
    "padded": {},
    "checkpointing": {"gradient_checkpointing": True},  # TRL's default
}
HELD_OUT, TEST = 24, 48
SCORE_EVERY = 4
ANY = range(MAX_LENGTH)


def _table(path: Path, *columns: str) -> Iterator[Pair]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file)
        yield from ((row[columns[0]], row[columns[1]]) for row in rows)


def _first_exchanges(folder: Path) -> Iterator[Pair]:
    for tree in map(json.loads, (folder / "oasst/en_100_tree.jsonl").read_bytes().splitlines()):
        yield from ((tree["prompt"]["text"], reply["text"]) for reply in tree["prompt"]["replies"])


def _entities(folder: Path) -> Iterator[Pair]:
    lines = (line.split() for line in (folder / "wnut17/train.conll").read_text(encoding="utf-8").split("\n"))
    for words in (list(words) for filled, words in itertools.groupby(lines, bool) if filled):
        named = ", ".join(f"{word} ({tag[2:]})" for word, tag in words if tag != "O")
        yield " ".join(word for word, _ in words), named or "No entity."


# How each kind of rows is read, and how many tokens one may have.
ROWS = {
    "short": (lambda folder: _table(folder / "e2e/train.csv", "mr", "ref"), ANY),
    "tweets": (_entities, ANY),
    "maths": (lambda folder: _table(folder / "gsm8k/train.jsonl", "question", "answer"), ANY),
    "mix": (_first_exchanges, range(512)),
    "long": (_first_exchanges, range(400, MAX_LENGTH)),
    "classes": (lambda folder: _table(folder / "banking77/train.csv", "text", "category"), ANY),
}


def course_of(args: argparse.Namespace) -> Course:
    from tokenizers import Tokenizer

    (read, lengths), tokenizer = ROWS[args.rows], Tokenizer.from_pretrained(args.model)
    rows = [row for row in read(args.data) if len(tokenizer.encode("\n".join(row))) in lengths]
    random.Random(0).shuffle(rows)
    count = args.batch * (WARM_UP + args.steps)
    train, classify = rows[:count], args.rows == "classes"
    prompts, answers = map(set, zip(*train, strict=True))
    others = [row for row in rows[count:] if row[0] not in prompts and (not classify or row[1] in answers)]
    if len(train) < count or len(others) < (HELD_OUT + TEST if args.rates else 1):
        raise SystemExit(f"There are only {len(rows)} such rows. Take fewer steps, or a smaller batch.")
    return Course(args.model, train, others[:HELD_OUT], args.batch, args.full, classify, others[HELD_OUT:][:TEST])


def best_rate(course: Course, rates: list[float]) -> float:
    """The sweep is not timed, so AdamW runs in the recipe, with the schedule that TRL is given."""
    losses = {}
    for rate in rates:
        flags = ("--optim", "adamw_torch_fused", "--warmup_steps", "0.1", "--learning_rate", str(rate))
        runner = Runner(functools.partial(race.recipe, flags=flags), course)
        for _ in range(course.steps):
            runner.step()
        losses[rate] = runner.score()
        runner.stop()
        print(f"AdamW at {rate:g}: {losses[rate]:.4f}", flush=True)
    return min(losses, key=losses.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", choices=list(ROWS), default="short")
    parser.add_argument("--rivals", nargs="+", choices=list(RIVALS), default=["grouped"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30, help=f"timed steps, after {WARM_UP} more")
    parser.add_argument("--full", action="store_true", help="train all weights")
    parser.add_argument("--rates", type=float, nargs="+", help="TRL gets the best of these, and its loss is the goal")
    args = parser.parse_args()
    course, curve, goals = course_of(args), {}, {}
    if args.rates and course.classify:
        raise SystemExit("--rates is for language models.")

    def score(step: int, runners: dict[str, Runner]) -> None:
        if step % SCORE_EVERY == 0 or step == course.steps:
            curve[step] = runners[OURS].score()
        if step == course.steps:
            goals.update({name: runners[name].score() for name in args.rivals})

    rate = {"learning_rate": best_rate(course, args.rates)} if args.rates else {}
    rival = race.trainer if course.classify else race.trl
    rivals = {name: functools.partial(rival, **RIVALS[name], **rate) for name in args.rivals}
    runners = race.race({OURS: race.recipe, **rivals}, course, score if args.rates else None)
    laps = runners[OURS].laps
    print(f"\n{sum(lap.tokens for lap in laps[1:]) / len(course.rows):.0f} tokens a row, {course.batch} rows a step")
    for name, found in race.speeds(runners).items():
        print(f"{name:14}", ", ".join(f"{column}: {value:.2f}" for column, value in found.items()))
    if curve:
        print("Ours:", ", ".join(f"step {step}: {loss:.4f}" for step, loss in curve.items()))
    for name, goal in goals.items():
        theirs, step = runners[name].seconds(course.steps), next((at for at in curve if curve[at] <= goal), None)
        ours = runners[OURS].seconds(step or course.steps)
        reached = f"reaches that at step {step}, in" if step else "has not reached that after"
        print(f"{name} ends at {goal:.4f} in {theirs:.1f} s. Ours {reached} {ours:.1f} s: {ours / theirs:.2f} of it.")


if __name__ == "__main__":
    main()
