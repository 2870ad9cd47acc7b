"""The held-out loss of each member and of the paper's three generations, through the recipes.

python -m benchmarks.family [--data ../shared/data] [--model EleutherAI/pythia-14m]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from accelerate.state import AcceleratorState

from benchmarks.recipe_runs import sample
from hf_emonavi import cli
from hf_emonavi.registration import NAMES

PAPER = ("--optim_args", "preset=paper")
RUNS = {
    "emonavi": (),
    **{name: ("--optim", name) for name in NAMES if name != "emonavi"},
    "emonavi with the shadow": ("--optim_args", "use_shadow=True"),
    "paper: gain alone": PAPER,
    "paper: with the shadow": ("--optim_args", "preset=paper, use_shadow=True"),
    "paper: with the filter": ("--optim", "emosens", *PAPER),
}


def held_out_loss(recipe: str, folder: Path, flags: list[str]) -> float:
    """In this process, since starting another takes as long as a run. A finished run is reused."""
    AcceleratorState._reset_state(reset_partial_state=True)
    with contextlib.redirect_stdout(sys.stderr):
        if cli.main([recipe, "--output_dir", str(folder), *flags]):
            raise SystemExit(f"{folder} failed.")
    return float(json.loads((folder / "all_results.json").read_bytes())["eval_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/family"), help="finished runs in it are reused")
    parser.add_argument("--steps", default="100")
    args = parser.parse_args()
    flags = ["--model_name_or_path", args.model, "--train_file", str(args.data / "banking77" / "train.csv")]
    flags += ["--eval_file", sample(args.data / "banking77" / "test.csv", 200, args.output_dir)]
    flags += ["--prompt_column", "category", "--response_column", "text", "--per_device_train_batch_size", "4"]
    flags += ["--max_steps", args.steps, "--save_strategy", "no", "--disable_tqdm", "true", "--eval_answers", "0"]
    print("| | LoRA | Over emonavi | Full | Over emonavi |\n|---|---|---|---|---|")
    first: dict[str, float] = {}
    for number, (name, own) in enumerate(RUNS.items()):
        cells = []
        for recipe in ("lora", "full"):
            loss = held_out_loss(recipe, args.output_dir / f"{recipe}-{number}", [*flags, *own])
            cells += [f"{loss:.4f}", f"{loss / first.setdefault(recipe, loss):.3f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
