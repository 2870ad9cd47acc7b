"""The recipes' automatic stop, against the best held-out loss of a run twice as long.

    python -m benchmarks.auto_stop --data FOLDER

FOLDER holds the training files of banking77, e2e and gsm8k. Each case runs on a sample with no length given, and
then for twice the steps at which it stopped, on the same held-out rows. Further flags go to every run.
"""

import argparse
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.recipe_runs import add_run_flags, pool, run_recipe, sample, write_summary


@dataclass(frozen=True)
class Case:
    recipe: str
    model: str
    file: str
    rows: int
    flags: tuple[str, ...]


LONGER, CLOSE = 2, 1.005
PYTHIA, MINILM = "EleutherAI/pythia-14m", "sentence-transformers/paraphrase-MiniLM-L3-v2"
CASES = {
    "lora-e2e": Case("lora", PYTHIA, "e2e/train.csv", 300, ("--prompt_column", "mr", "--response_column", "ref")),
    "full-gsm8k-questions": Case("full", PYTHIA, "gsm8k/train.jsonl", 200, ("--text_column", "question")),
    "full-banking77": Case("full", MINILM, "banking77/train.csv", 500, ()),
}


def measure(name: str, args: argparse.Namespace, further: list[str]) -> dict[str, Any]:
    case = CASES[name]
    folder = args.output_dir / name
    data = sample(args.data / case.file, args.scale * case.rows, folder)
    flags = ["--model_name_or_path", case.model, "--train_file", data, "--seed", str(args.seed), "--eval_answers", "0"]
    flags += [*case.flags, *further]

    stopped = run_recipe(case.recipe, folder / "stopped", flags)
    # Evaluations that are asked for change nothing, so this run takes the same steps, and shows them more closely.
    closely = ["--max_steps", str(LONGER * stopped["steps"]), "--eval_steps", str(max(5, stopped["steps"] // 10))]
    longer = run_recipe(case.recipe, folder / "longer", [*flags, *closely])
    curve = [(entry["step"], entry["eval_loss"]) for entry in longer["history"] if "eval_loss" in entry]
    best = min(stopped["eval_loss"], *(loss for _, loss in curve))
    close = next((step for step, loss in curve if loss <= CLOSE * best), stopped["result_step"])

    # Trainer's train_runtime includes the evaluations during training, but none after it.
    timed = [entry for entry in stopped["history"] if "eval_runtime" in entry or "train_runtime" in entry]
    after = itertools.dropwhile(lambda entry: "train_runtime" not in entry, timed)
    seconds = sum(entry.get("train_runtime", entry.get("eval_runtime")) for entry in after)
    return {
        "case": name,
        "stopped_at": stopped["steps"],
        "epochs": stopped["epoch"],
        "result_step": stopped["result_step"],
        "loss": stopped["eval_loss"],
        "close_at": close,
        "best": best,
        "ratio": stopped["eval_loss"] / best,
        "evaluation_share": sum(entry.get("eval_runtime", 0) for entry in timed) / seconds,
        "seconds": seconds,
        "reason": stopped["stop_reason"],
        "curve": curve,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=int, default=1, help="take this many times each case's rows")
    add_run_flags(parser, "auto_stop")
    args, further = parser.parse_known_args()

    with pool(args.parallel, len(args.cases)) as runs:
        rows = list(runs.map(lambda name: measure(name, args, further), args.cases))
    write_summary(args.output_dir, rows)
    print("| Case | Stopped at step | Epochs | Result | Best | Ratio | First within 0.5% | Time evaluating |")
    print("|---|---|---|---|---|---|---|---|")
    for row in rows:
        print(
            "| `{case}` | {stopped_at} | {epochs:.1f} | {loss:.4f} | {best:.4f} "
            "| {ratio:.3f} | step {close_at} | {evaluation_share:.1%} |".format(**row)
        )


if __name__ == "__main__":
    main()
