"""`emonavi eval`: a run or a model on held-out rows, beside its base."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from hf_emonavi import console
from hf_emonavi.cli.trying import add_model_arguments
from hf_emonavi.errors import require_at_least

WORST_CLASSES = 10
COLUMNS = ("prompt", "response", "text", "pair", "label")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi eval", description="Score a run or a model, beside its base.")
    add_model_arguments(parser)
    parser.add_argument("--eval_file", nargs="+", action="extend", required=True, metavar="FILE")
    parser.add_argument("--base", help="the model to compare with, if not the one that was tuned")
    parser.add_argument("--eval_answers", type=int, default=200, help="the most answers to generate (default: 200)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    parser.add_argument("--max_length", type=int, help="default: as in training")
    for name in (*(f"{part}_column" for part in COLUMNS), "separator", "chat_template"):
        parser.add_argument(f"--{name}", help="as in training")
    args = parser.parse_args(argv)
    require_at_least(0, eval_answers=args.eval_answers)

    from hf_emonavi.data.options import DataOptions
    from hf_emonavi.recipes.evaluate import compare
    from hf_emonavi.runs.evaluation import comparison
    from hf_emonavi.runs.trained import open_trained

    with console.quiet_libraries():
        trained = open_trained(args.run, args.model_name_or_path, args.trust_remote_code)
        given = {key: value for key, value in vars(args).items() if hasattr(DataOptions, key) and key != "eval_file"}
        found = compare(trained, DataOptions(train_file=args.eval_file, **given), args.base, args.eval_answers)
    if args.json:
        print(json.dumps({"result": _numbers(found.result), "base": found.base and _numbers(found.base)}, indent=2))
        return 0
    print(console.table(comparison(found.base, found.result, ("base", "result"))))
    if found.base and found.change_margin is not None:
        change = found.result.loss - found.base.loss
        verdict = "These rows cannot tell them apart" if abs(change) <= found.change_margin else "The result is better"
        verdict = "The result is worse" if change > found.change_margin else verdict
        print(f"\n{verdict}: the loss changed by {change:+.4f} ± {found.change_margin:.4f} (95% interval).")
    _print_classes(found.result.findings)
    return 0


def _numbers(evaluation: Any) -> dict[str, Any]:
    details = {
        name: value for name in ("counts", "classes", "confusions") if (value := getattr(evaluation.findings, name))
    }
    return dict(evaluation.numbers() | {"examples": evaluation.examples} | details)


def _print_classes(findings: Any) -> None:
    if classes := sorted(findings.classes, key=lambda one: one["f1"]):
        heading = "class" if len(classes) <= WORST_CLASSES else f"the worst {WORST_CLASSES} of {len(classes)} classes"
        rows = [
            [one["label"], *(f"{one[key]:.3f}" for key in ("precision", "recall", "f1")), one["rows"]]
            for one in classes
        ]
        print(f"\n{console.table([[heading, 'precision', 'recall', 'F1', 'rows'], *rows[:WORST_CLASSES]])}")
    if findings.confusions:
        print(
            f"\n{console.table([['label', 'taken for', 'rows'], *(list(one.values()) for one in findings.confusions)])}"
        )
