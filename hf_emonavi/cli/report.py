"""`emonavi report`: plot one run, or compare several."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi.runs.records import REPORT, last_stage, record_of
from hf_emonavi.runs.report import Run, write


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi report", description="Plot one run, or compare several.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the --output_dir of a recipe or a Trainer")
    parser.add_argument("--output", "-o", type=Path, help=f"default: {REPORT} in the one RUN, or else here")
    args = parser.parse_args(argv)
    runs = []
    for given in (path.resolve() for path in args.runs):
        folder = last_stage(given)
        earlier = [(name, folder.parent / name) for name in record_of(folder).stages[:-1]]
        namesakes = sum(path.resolve().name == given.name for path in args.runs) > 1
        name = f"{given.parent.name}/{given.name}" if namesakes else given.name
        runs.append(Run(name, [*(stage for stage in earlier if stage[1].is_dir()), (folder.name, folder)]))
    output = args.output or (args.runs[0] / REPORT if len(runs) == 1 else Path(REPORT))
    write(runs, output)
    print(output)
    return 0
