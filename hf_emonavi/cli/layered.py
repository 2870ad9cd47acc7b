"""`emonavi layered`."""

from collections.abc import Sequence
from typing import Any

from hf_emonavi.cli.launch import launch
from hf_emonavi.cli.train import exit_status
from hf_emonavi.recipes.layered import plan_stages, run_stages
from hf_emonavi.recipes.options import parse_stages


def main(argv: Sequence[str]) -> int:
    shared, stages = parse_stages(argv)
    plans = plan_stages(shared, stages)
    if (status := launch("layered", argv, _first_stage(shared, stages))) is not None:
        return status
    return exit_status(lambda request: run_stages(plans, shared.get("adapter"), request), shared)


def _first_stage(shared: dict[str, Any], stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Its settings, with the method that needs the most memory in any stage."""
    values = {key: value for key, value in (shared | stages[0]).items() if key != "name"}
    return values | ({"method": "full"} if any(stage.get("method") == "full" for stage in stages) else {})
