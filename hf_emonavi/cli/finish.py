"""`emonavi finish`: make an unfinished run's best weights its result."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="emonavi finish",
        description="Make an unfinished run's best weights its result, with no further step.",
        epilog="Any training flag may follow, such as the run's own --metric or --trust_remote_code.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    args, flags = parser.parse_known_args(argv)

    from hf_emonavi.cli.train import status_of
    from hf_emonavi.recipes.finetune import finish

    return status_of(lambda: finish(args.run.expanduser(), flags))
