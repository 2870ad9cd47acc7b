"""Run a suite, then write its tables. Finished runs are kept, so the command can be stopped and repeated."""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.quality import page, plan, results, tables
from benchmarks.quality.cases import SUITES

HERE = Path(__file__).resolve().parent


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cases", nargs="+", help="only these")
    parser.add_argument(
        "--stages", nargs="*", choices=plan.STAGES, help="by default the suite's own; none trains nothing"
    )
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="laid out as docs/results/quality.md says"
    )
    parser.add_argument("--models", type=Path, help="a folder of local copies of the models, in place of the Hub")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="give a new folder to measure afresh")
    parser.add_argument(
        "--page", type=Path, help="a Markdown page to put the tables in, such as docs/results/quality.md"
    )
    parser.add_argument("--plot", type=Path, help="of the development suite, such as docs/reference/rule.png")
    args = parser.parse_args(arguments)

    cases, path = SUITES[args.suite], args.results / f"{args.suite}.jsonl"
    if unknown := set(args.cases or ()) - {case.name for case in cases}:
        parser.error(f"the {args.suite} suite has no case {', '.join(sorted(unknown))}")
    stages = args.stages if args.stages is not None else ("ours", "parts" if args.suite == "development" else "adamw")
    chosen = [case for case in cases if not args.cases or case.name in args.cases]
    while jobs := plan.pending(chosen, results.read(path), stages):
        if not args.data.is_dir():
            parser.error(f"{args.data} is not a folder; give the data with --data")
        from benchmarks.quality import bench, train  # slow to import, and the tables need neither

        case, start = next(case for case in cases if case.name == jobs[0].case), time.process_time()
        result = train.run(case, jobs[0], bench.Folders(args.data, args.models))
        results.append(path, jobs[0], result)
        print(f"{jobs[0]}: {result.test.loss:.4f} in {time.process_time() - start:.0f} s", flush=True)
        gc.collect()  # Trainer's parts refer to each other

    parts = tables.of_suite(args.suite, cases, results.read(path))
    if args.plot:
        page.plot(args.plot, results.read(path))
    if args.page:
        page.fill(args.page, parts)
    else:
        print(*parts.values(), sep="\n\n")


if __name__ == "__main__":
    main()
