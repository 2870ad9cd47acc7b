"""Two tasks in turn with the layered recipe: what the first loses, and what the second gives up.

    python -m benchmarks.layered --data FOLDER

FOLDER holds e2e/{train,eval}.csv and gsm8k/{train,test}.jsonl. Further flags go to every run.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from benchmarks.recipe_runs import add_run_flags, first_lines, pool, run_recipe, write_summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=250, help="in each stage")
    parser.add_argument("--held_out", type=int, help="use only the first rows of each held-out file")
    add_run_flags(parser, "layered")
    args, further = parser.parse_known_args()

    def stage(name: str, train: str, held_out: str, **more: str) -> dict[str, str]:
        files = {
            "train_file": str(args.data / name / train),
            "eval_file": first_lines(args.data / name / held_out, args.held_out, args.output_dir),
        }
        return {"name": name, **files, **more}

    e2e = stage("e2e", "train.csv", "eval.csv", prompt_column="mr", response_column="ref")
    gsm8k = stage("gsm8k", "train.jsonl", "test.jsonl")
    configs = {
        "replay": {"stages": [e2e, gsm8k]},
        # As when a stage's length is in epochs: the replayed rows come on top of as many new ones as "alone" sees.
        "replay-on-top": {"stages": [e2e, {**gsm8k, "max_steps": round(args.steps * 1.25)}]},
        "no-replay": {"stages": [e2e, gsm8k], "replay": 0},
        "alone": {"stages": [gsm8k]},
    }

    def run(name: str) -> dict[str, Any]:
        if name in ("replay-on-top", "no-replay") and not args.parallel and not (args.output_dir / name).exists():
            shutil.copytree(args.output_dir / "replay/e2e", args.output_dir / name / "e2e")  # It is the same stage.
        config = args.output_dir / f"{name}.yaml"
        config.write_text(yaml.safe_dump({"max_steps": args.steps, **configs[name]}), encoding="utf-8")
        flags = ["--config", str(config), "--model_name_or_path", args.model]
        return run_recipe("layered", args.output_dir / name, [*flags, "--seed", str(args.seed), *further], "gsm8k")

    with pool(args.parallel, len(configs)) as runs:
        results = dict(zip(configs, runs.map(run, configs), strict=True))
    alone = results.pop("alone")["eval_loss"]
    summary: dict[str, Any] = {"steps": args.steps, "gsm8k_alone": alone}
    print(f"| | E2E after its stage | E2E after GSM8K | Change | GSM8K | Over GSM8K alone ({alone:.4f}) |")
    print("|---|---|---|---|---|---|")
    for name, result in results.items():
        before = json.loads((args.output_dir / name / "e2e/all_results.json").read_bytes())["eval_loss"]
        after, second = result["earlier_stages"]["e2e"], result["eval_loss"]
        summary[name] = {"e2e_before": before, "e2e_after": after, "gsm8k": second}
        first_task = f"{before:.4f} | {after:.4f} | {after / before - 1:+.1%}"
        print(f"| {name} | {first_task} | {second:.4f} | {second / alone - 1:+.1%} |")
    print("Targets, with replay: at most +3% in both.")
    write_summary(args.output_dir, summary)


if __name__ == "__main__":
    main()
