"""Run jobs and print their table: `python -m benchmarks.jobs DATA [JOB ...]`. A run that is stored is not repeated."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.jobs.catalog import JOBS, Job
from hf_emonavi.cli.train import LEARNT_NOTHING

Result = dict[str, Any]


def timed(command: list[Any], cache: Path) -> dict[str, float]:
    """Seconds on the clock, and of the CPU. With one thread, the second is what the first is on an idle machine."""

    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, before = time.monotonic(), used()
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
    ended = subprocess.run([sys.executable, "-m", *map(str, command)], env=environment, check=False, stdout=sys.stderr)
    if ended.returncode != LEARNT_NOTHING:  # Such a result is scored as any other.
        ended.check_returncode()
    return {"seconds": round(time.monotonic() - began, 1), "cpu_seconds": round(used() - before, 1)}


def run(name: str, data: Path, settings: tuple[float, int] | None, seed: int) -> Result:
    """The rival with these settings, or with none our command."""
    from benchmarks.jobs.score import score

    job = JOBS[name]
    train, test = job.rows(data)
    with tempfile.TemporaryDirectory() as folder:
        rows, output, cache = (Path(folder, part) for part in ("train.jsonl", "run", "cache"))
        rows.write_text("".join(json.dumps(row) + "\n" for row in train), encoding="utf-8")
        if settings:
            found: Result = timed(["benchmarks.jobs.rival", name, rows, output, *settings, seed], cache)
        else:
            flags = ["--model_name_or_path", job.model, "--train_file", rows, "--output_dir", output, "--seed", seed]
            flags += ["--chat_template", job.template] if job.template else []
            found = timed(["hf_emonavi", job.recipe, *flags], cache)
            found["epochs"] = round(json.loads((output / "all_results.json").read_bytes())["epoch"], 2)
        return {"job": name, "rival": settings and list(settings), "seed": seed} | found | score(job, output, test)


def errors(job: Job, runs: list[Result]) -> float:
    return statistics.fmean(run["loss"] if job.measure == "loss" else 1 - run["right"] for run in runs)


def best_rival(job: Job, runs: list[Result]) -> list[Result]:
    """All seeds of the settings that do best on the first seed's test rows, which favours the rival."""
    tried = [run for run in runs if run["rival"] and run["seed"] == 0]
    best = min(tried, key=lambda run: (errors(job, [run]), run["loss"]), default=None)
    return [run for run in runs if best and run["rival"] == best["rival"]]


def table(results: list[Result], clock: str) -> str:
    lines = [
        "| Job | Measure | Seeds | Rival's settings tried | Rival | Ours | Errors | Seconds: rival | Ours | Time |"
    ]
    lines.append("|---" * 10 + "|")
    for name, job in JOBS.items():
        runs = [run for run in results if run["job"] == name]
        sides = best_rival(job, runs), [run for run in runs if not run["rival"]]
        if not all(sides):
            continue
        wrong = [errors(job, side) for side in sides]
        shown = [f"{value:.3f}" if job.measure == "loss" else f"{1 - value:.1%}" for value in wrong]
        seconds = [statistics.fmean(run[clock] for run in side) for side in sides]
        cells = [f"`{name}`" + " (development)" * job.development, job.measure, min(map(len, sides))]
        cells += [len({tuple(run["rival"]) for run in runs if run["rival"]}), *shown, f"**{wrong[1] / wrong[0]:.2f}**"]
        cells += [*(f"{value:.0f}" for value in seconds), f"**{seconds[1] / seconds[0]:.2f}**"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; with none, only the table")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--sides", nargs="+", choices=("rival", "ours"), default=("rival", "ours"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweep", type=int, help="try only so many of the rival's settings")
    parser.add_argument("--clock", choices=("cpu_seconds", "seconds"), default="cpu_seconds", help="on a GPU, seconds")
    args = parser.parse_args()

    def stored() -> list[Result]:
        return list(map(json.loads, args.results.read_text().splitlines())) if args.results.exists() else []

    def ensure(name: str, settings: Any, seed: int) -> None:
        if (name, settings and list(settings), seed) not in [(r["job"], r["rival"], r["seed"]) for r in stored()]:
            result = run(name, args.data, settings, seed)
            with args.results.open("a") as file:
                print(json.dumps(result), file=file)

    for name in args.jobs:
        for settings in JOBS[name].sweep[: args.sweep] if "rival" in args.sides else ():
            ensure(name, settings, 0)
        for seed in range(args.seeds):
            if "rival" in args.sides:
                ensure(name, best_rival(JOBS[name], [r for r in stored() if r["job"] == name])[0]["rival"], seed)
            if "ours" in args.sides:
                ensure(name, None, seed)
    print(table(stored(), args.clock))


if __name__ == "__main__":
    main()
