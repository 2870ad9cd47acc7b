"""Run a suite, then write its tables and plot. Finished runs are kept, so the command can be stopped and repeated."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.quality import page, plot, results, tables
from benchmarks.quality.cases import SUITES

HERE = Path(__file__).resolve().parent


def add_folder_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="laid out as docs/quality.md says")
    parser.add_argument("--models", type=Path, help="a folder of local copies of the models, in place of the Hub")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="give a new folder to measure afresh")
    parser.add_argument("--page", type=Path, default=HERE.parents[1] / "docs" / "quality.md", help="plot goes beside")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    add_folder_flags(parser)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, for a large GPU")
    parser.add_argument("--report_only", action="store_true", help="train nothing")
    args = parser.parse_args(arguments)

    cases, path, failed = SUITES[args.suite], args.results / f"{args.suite}.jsonl", []
    if not args.report_only:
        if not args.data.is_dir():
            parser.error(f"{args.data} is not a folder; give the data with --data")
        from benchmarks.quality import execute, train  # slow to import, and a report needs neither

        failed = execute.execute(cases, train.Folders(args.data, args.models), path, args.workers)
    done = results.read(path)
    if cases := [case for case in cases if tables.first_seed_ratio(case, "emonavi", done)]:
        page.fill(args.page, {name: table(cases, done) for name, table in tables.TABLES.items()})
        plot.draw(cases, done, args.page.with_suffix(".png"))
        print(tables.headline(cases, done))
    if failed or not cases:
        raise SystemExit(f"{len(failed)} runs failed." if failed else f"{path} holds no finished case.")


if __name__ == "__main__":
    main()
