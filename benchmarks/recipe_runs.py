"""Start recipes, for the benchmarks that measure them."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hf_emonavi import cli
from hf_emonavi.data.files import read_records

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


def sample(source: Path, count: int, folder: Path) -> str:
    """The same random rows on every call, as a file in `folder`."""
    records = [fields for _, fields in read_records(source, is_header=lambda names: True)]
    path = folder / source.parent.name / f"{source.stem}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in random.Random(0).sample(records, count)), "utf-8")
    return str(path)


def _logged(argv: list[str], log: Path) -> None:
    with log.open("w", encoding="utf-8") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(argv))


def run_recipe(recipe: str, folder: Path, flags: list[str], stage: str = "", launch: bool = False) -> dict[str, Any]:
    """Run a recipe in a process of its own, and return its results, or one stage's, with the log history.

    With `launch` that is `accelerate launch recipes/RECIPE.py`; otherwise a fork, which spares the imports.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    log = folder.parent / f"{folder.name}.log"
    flags = ["--output_dir", str(folder), "--disable_tqdm", "true", *flags]
    if launch:
        command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", RECIPES / f"{recipe}.py"]
        with log.open("w", encoding="utf-8") as file:
            status = subprocess.run([*command, *flags], stdout=file, stderr=subprocess.STDOUT).returncode
    else:
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["hf_emonavi.recipes.finetune", "matplotlib.figure"])
        process = forks.Process(target=_logged, args=([recipe, *flags], log))
        process.start()
        process.join()
        status = process.exitcode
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
