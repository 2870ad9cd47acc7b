"""`emonavi report`: plot one run, or compare several."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi.runs import ownership
from hf_emonavi.runs.records import REPORT, last_stage, own_record, record_of
from hf_emonavi.runs.report import Run, is_unedited, write

logger = logging.getLogger(__name__)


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
    output = args.output or _free_place(args.runs[0] if len(runs) == 1 else Path())
    write(runs, output)
    print(output)
    return 0


def _free_place(folder: Path) -> Path:
    """Where no page of the user's is. One of 0.5.0 is known as unedited only by its run's record."""
    path = folder / REPORT
    while path.exists() and not (is_unedited(path) or path.name in ownership.untouched(folder, own_record(folder))):
        path = folder / ownership.beside(path.name)
    if path.name != REPORT:
        logger.warning("%s is yours, so the new one is %s.", folder / REPORT, path.name)
    return path
