"""The LoRA recipe with no rate given, against the same recipe with AdamW at 1e-3 and 3e-3, on GSM8K.

    python -m benchmarks.recipe_lora --data FOLDER

FOLDER holds train.jsonl and test.jsonl, with the fields `question` and `answer`. Further flags go to every run.
"""

import argparse
from pathlib import Path

from benchmarks.recipe_runs import add_run_flags, first_lines, pool, run_recipe, write_summary

ADAMW = ["--optim", "adamw_torch", "--lr_scheduler_type", "linear", "--warmup_steps", "0.1", "--learning_rate"]
OPTIMIZERS = {"emonavi": [], "adamw-1e-3": [*ADAMW, "1e-3"], "adamw-3e-3": [*ADAMW, "3e-3"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--held_out", type=int, help="use only the first rows of test.jsonl")
    add_run_flags(parser, "recipe_lora")
    args, further = parser.parse_known_args()

    common = ["--model_name_or_path", args.model, "--max_steps", str(args.steps), "--seed", str(args.seed)]
    common += [
        "--train_file",
        str(args.data / "train.jsonl"),
        "--eval_file",
        first_lines(args.data / "test.jsonl", args.held_out, args.output_dir),
    ]
    common += ["--prompt_column", "question", "--response_column", "answer", *further]
    with pool(args.parallel, len(OPTIMIZERS)) as runs:
        results = runs.map(
            lambda name: run_recipe("lora", args.output_dir / name, common + OPTIMIZERS[name], launch=True), OPTIMIZERS
        )
        losses = {name: result["eval_loss"] for name, result in zip(OPTIMIZERS, results, strict=True)}

    ratio = losses["emonavi"] / min(loss for name, loss in losses.items() if name != "emonavi")
    for name, loss in losses.items():
        print(f"{name:12} held-out loss {loss:.4f}")
    print(f"EmoNAVI over the better AdamW: {ratio:.4f} (target: at most 1.02)")
    summary = {"steps": args.steps, "seed": args.seed, "eval_loss": losses, "ratio": ratio}
    write_summary(args.output_dir, summary)


if __name__ == "__main__":
    main()
