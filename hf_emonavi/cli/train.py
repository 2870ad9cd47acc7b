"""`emonavi lora` and `emonavi full`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from hf_emonavi.cli.launch import launch
from hf_emonavi.errors import UserError
from hf_emonavi.recipes.job import Stage, prepare
from hf_emonavi.recipes.options import parse
from hf_emonavi.recipes.ranks import leave_group_at_exit
from hf_emonavi.recipes.run import execute
from hf_emonavi.recipes.signals import StopRequest
from hf_emonavi.recipes.trainer import Interrupted
from hf_emonavi.trainer import TrainingFailed

logger = logging.getLogger(__name__)


def run(recipe: str, argv: Sequence[str]) -> int:
    """Run `lora` or `full` with these flags, and return the exit status."""
    values = parse(recipe, argv)
    if (status := launch(recipe, argv, values)) is not None:
        return status
    return exit_status(lambda request: execute(prepare(recipe, values, Stage()), request), values)


def exit_status(work: Callable[[StopRequest], None], values: dict[str, Any]) -> int:
    """Do a command's work, and say how to go on if a signal ends it."""
    status = 0
    try:
        work(StopRequest())
    except Interrupted as stop:
        unless = " without --overwrite_output_dir" if values.get("overwrite_output_dir") else ""
        logger.info("Interrupted, and saved as %s. The same command%s continues.", stop.checkpoint, unless)
        status = 128 + stop.signal
    except TrainingFailed as error:
        raise UserError(str(error)) from None
    leave_group_at_exit()
    return status
