"""Two independent runs on halves of GSM8K, merged, for two rounds, beside one run on all the data.

    python -m benchmarks.merge --data FOLDER

FOLDER holds train.jsonl and test.jsonl. A round is one epoch. Further flags go to every run.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.recipe_runs import add_run_flags, first_lines, pool, run_recipe, write_summary
from hf_emonavi import cli

HALVES = {"a": ["--shard", "1/2"], "b": ["--shard", "2/2", "--learning_rate", "1e-3"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="use only the first rows of train.jsonl")
    parser.add_argument("--held_out", type=int, help="use only the first rows of test.jsonl")
    parser.add_argument("--batch", type=int, default=4, help="rows per step; the second half takes twice as many")
    add_run_flags(parser, "merge")
    args, further = parser.parse_known_args()
    common = ["--model_name_or_path", args.model, *further]
    common += ["--train_file", first_lines(args.data / "train.jsonl", args.rows, args.output_dir)]
    common += ["--eval_file", first_lines(args.data / "test.jsonl", args.held_out, args.output_dir)]

    def run(name: str, *flags: str, seed: int = 0) -> dict[str, Any]:
        batch = ["--per_device_train_batch_size", str(args.batch * (2 if "2/2" in flags else 1))]
        return run_recipe("lora", args.output_dir / name, [*common, *batch, "--seed", str(args.seed + seed), *flags])

    def curve(result: dict[str, Any]) -> list[float]:
        return [entry["eval_loss"] for entry in result["history"] if "eval_loss" in entry]

    losses = {}
    with pool(args.parallel, 4) as runs:
        together = runs.submit(run, "all", "--num_train_epochs", "2", "--eval_strategy", "epoch")
        start: list[str] = []
        merges = {}
        for number in (1, 2):
            halves = {
                f"{name}{number}": runs.submit(
                    run, f"{name}{number}", *flags, *start, "--num_train_epochs", "1", seed=at
                )
                for at, (name, flags) in enumerate(HALVES.items(), 2 * number - 2)
            }
            losses |= {name: half.result()["eval_loss"] for name, half in halves.items()}
            merged = args.output_dir / f"merged{number}"
            folders = [str(args.output_dir / name) for name in halves]
            if cli.main(["merge", *folders, "--output_dir", str(merged), "--overwrite_output_dir"]):
                raise SystemExit(1)
            start = ["--adapter", str(merged)]
            # The evaluation before a run's first step is that of the adapter it starts from.
            merges[merged.name] = runs.submit(run, f"score{number}", *start, "--max_steps", "1", "--eval_on_start")
        losses |= {name: curve(scored.result())[0] for name, scored in merges.items()}
        losses |= dict(zip(("all1", "all2"), curve(together.result()), strict=False))

    print("| Round | Half 1 | Half 2 | Merged | One run on all the data |\n|---|---|---|---|---|")
    for number in (1, 2):
        print(
            f"| {number} | "
            + " | ".join(f"{losses[f'{name}{number}']:.4f}" for name in (*HALVES, "merged", "all"))
            + " |"
        )
    print("Target: the merge is below both halves.")
    write_summary(args.output_dir, losses)


if __name__ == "__main__":
    main()
