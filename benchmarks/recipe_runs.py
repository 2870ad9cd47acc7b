"""Start a recipe as a user would, for the benchmarks that measure the recipes."""

import argparse
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RECIPES = Path(__file__).resolve().parents[1] / "recipes"


def add_run_flags(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--output_dir", type=Path, default=Path("runs") / name, help="finished runs in it are reused")
    parser.add_argument("--parallel", action="store_true", help="start the runs at once, as on a large GPU")
    parser.add_argument("--seed", type=int, default=42)


def first_lines(source: Path, count: int | None, folder: Path) -> str:
    """A copy in `folder` of a file's first rows, or of all if `count` is None. No row may span lines."""
    path = folder / source.parent.name / source.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as file:
        path.write_bytes(b"".join(itertools.islice(file, count and count + (source.suffix == ".csv"))))
    return str(path)


def run_recipe(recipe: str, folder: Path, flags: list[str], stage: str = "") -> dict[str, Any]:
    """Run `accelerate launch recipes/RECIPE.py`, and return its results, or one stage's, with the log history."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    log = folder.parent / f"{folder.name}.log"
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command += [str(RECIPES / f"{recipe}.py"), "--output_dir", str(folder), "--disable_tqdm", "true", *flags]
    with log.open("w", encoding="utf-8") as file:
        status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT).returncode
    if status:
        raise SystemExit(f"{folder.name} failed:\n{log.read_text(encoding='utf-8')[-3000:]}")
    results, state = (
        json.loads((folder / stage / name).read_bytes()) for name in ("all_results.json", "trainer_state.json")
    )
    return {**results, "history": state["log_history"]}


def write_summary(folder: Path, summary: Any) -> None:
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")


def pool(parallel: bool, jobs: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(jobs if parallel else 1)
