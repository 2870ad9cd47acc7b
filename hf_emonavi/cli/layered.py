"""`emonavi layered`."""

from collections.abc import Sequence

from hf_emonavi.cli.train import exit_status
from hf_emonavi.recipes.layered import plan_stages, run_stages
from hf_emonavi.recipes.options import parse_stages


def main(argv: Sequence[str]) -> int:
    shared, stages = parse_stages(argv)
    plans = plan_stages(shared, stages)
    return exit_status(lambda request: run_stages(plans, shared.get("adapter"), request), shared)
