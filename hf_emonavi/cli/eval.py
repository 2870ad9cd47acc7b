"""`emonavi eval`: a run or a model on held-out rows, beside what it began from."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from hf_emonavi import console
from hf_emonavi.cli.trying import add_model_arguments, add_reading_arguments, reading_flags
from hf_emonavi.errors import require_at_least

WORST_CLASSES = 10


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi eval", description="Score a run or a model, beside its start.")
    add_model_arguments(parser)
    parser.add_argument("--eval_file", nargs="+", action="extend", required=True, metavar="FILE")
    parser.add_argument("--base", help="the run, model or adapter to compare with, if not what the run began from")
    parser.add_argument("--metric", help="how to judge each answer: exact, number, json, wer or FILE.py:NAME")
    parser.add_argument("--eval_answers", type=int, default=200, help="the most tool calls to compare (default: 200)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    add_reading_arguments(parser)
    args = parser.parse_args(argv)
    require_at_least(0, eval_answers=args.eval_answers)

    from hf_emonavi.recipes.evaluate import compare
    from hf_emonavi.runs.evaluation import comparison
    from hf_emonavi.runs.trained import open_trained

    with console.quiet_libraries():
        trained = open_trained(args.run, args.model_name_or_path, args.trust_remote_code)
        flags = reading_flags(args) | {"train_file": args.eval_file}
        found = compare(trained, flags, args.base, args.eval_answers, args.metric)
    if args.json:
        sides = {"result": _numbers(found.result), "base": found.base and _numbers(found.base)}
        print(json.dumps(sides | {"verdict": found.verdict.sentence}, indent=2))
        return 0
    print(console.table(comparison(found.base, found.result, ("base", "result"))))
    _print_classes(found.result.metrics)
    print(f"\n{found.verdict.sentence}")
    return 0


def _numbers(evaluation: Any) -> dict[str, Any]:
    details = {
        name: value for name in ("counts", "classes", "confusions") if (value := getattr(evaluation.metrics, name))
    }
    return dict(evaluation.numbers() | {"examples": evaluation.examples} | details)


def _print_classes(metrics: Any) -> None:
    if classes := sorted(metrics.classes, key=lambda one: one["f1"]):
        heading = "class" if len(classes) <= WORST_CLASSES else f"the worst {WORST_CLASSES} of {len(classes)} classes"
        rows = [
            [one["label"], *(f"{one[key]:.3f}" for key in ("precision", "recall", "f1")), one["rows"]]
            for one in classes
        ]
        print(f"\n{console.table([[heading, 'precision', 'recall', 'F1', 'support'], *rows[:WORST_CLASSES]])}")
    if confusions := [list(one.values()) for one in metrics.confusions]:
        print(f"\n{console.table([['label', 'taken for', 'rows'], *confusions])}")
