"""`hf_emonavi.finetune()`: a recipe as one call. The commands `lora`, `full` and `layered` make this call."""

import contextlib
import json
import logging
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hf_emonavi import console
from hf_emonavi.data.in_memory import as_files
from hf_emonavi.engines.ranks import leave_group_at_exit
from hf_emonavi.errors import UserError
from hf_emonavi.recipes.layered import plan_stages, run_stages
from hf_emonavi.recipes.run import execute
from hf_emonavi.runs.records import RESULTS
from hf_emonavi.trainer import TrainingFailed
from hf_emonavi.training.identity import begun_revision
from hf_emonavi.training.job import Stage, prepare
from hf_emonavi.training.options import RECIPES, from_keywords, stages_from_keywords
from hf_emonavi.training.signals import StopRequest
from hf_emonavi.training.trainer import Interrupted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A result: its folder, and its `all_results.json`. For a layered run, those of the last stage."""

    path: Path
    metrics: dict[str, Any]


def finetune(
    model: str | os.PathLike[str] | None = None,
    data: Any = None,
    method: Literal["lora", "full", "layered"] = "lora",
    *,
    stages: Sequence[Mapping[str, Any]] | None = None,
    **flags: Any,
) -> Run:
    """Fine-tune a model, or continue the run that the same call began.

    Args:
        model: A Hub name or a folder. It may be left out if `adapter` or `config` names it.
        data: A path, a list of paths, a list of dicts, a `datasets.Dataset` or `DatasetDict`, or a pandas DataFrame.
        method: The recipe.
        stages: For "layered", each stage's name and own flags.
        **flags: The flags of `emonavi lora --help-all`, as Python values, such as `output_dir="runs/a", lora_r=8`.
            `eval_file`, and a stage's `train_file`, take anything that `data` does.

    Raises:
        UserError: For anything that the caller can fix. Its message names the cause.
        KeyboardInterrupt: After Ctrl-C, once the run is saved. After SIGTERM it is `SystemExit`.
    """
    if method not in RECIPES:
        raise UserError(f"method must be one of {', '.join(map(repr, RECIPES))}; got {method!r}.")
    if stages is not None and method != "layered":
        raise UserError('stages are for method="layered".')
    for key, value in (("model_name_or_path", model), ("train_file", data)):
        if value is not None and flags.setdefault(key, value) is not value:
            raise UserError(f"{key} is given twice.")
    if (flags.get("num_processes") or 1, flags.get("engine") or "ddp") != (1, "ddp") and "WORLD_SIZE" not in os.environ:
        raise UserError("finetune() starts no processes. Use the command, or start your script with accelerate launch.")
    with console.showing_log(), console.quiet_libraries(), _ending(flags):
        request = StopRequest()
        if method == "layered":
            shared, own = stages_from_keywords(_with_files(flags), list(map(_with_files, stages or ())))
            first = plan_stages(shared, own)[0]
            shared |= begun_revision(first.recipe, first.values | {"adapter": shared.get("adapter")})
            with _token(shared):
                path = run_stages(plan_stages(shared, own), shared.get("adapter"), request)
        else:
            values = from_keywords(method, _with_files(flags))
            with _token(values):
                job = prepare(method, values | begun_revision(method, values), Stage())
                execute(job, request)
            path = Path(job.args.output_dir)
    return Run(path, json.loads((path / RESULTS).read_bytes()))


def _with_files(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: as_files(value, key) if key in ("train_file", "eval_file") else value for key, value in flags.items()}


@contextlib.contextmanager
def _token(values: dict[str, Any]) -> Iterator[None]:
    """Each library's downloads read the token from the environment."""
    with contextlib.ExitStack() as stack:
        if token := values.get("hub_token"):
            earlier, os.environ["HF_TOKEN"] = os.environ.get("HF_TOKEN"), token
            stack.callback(lambda: os.environ.update(HF_TOKEN=earlier) if earlier else os.environ.pop("HF_TOKEN"))
        yield


@contextlib.contextmanager
def _ending(flags: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        unless = " without --overwrite_output_dir" if flags.get("overwrite_output_dir") else ""
        logger.info("Interrupted, and saved as %s. The same command%s continues.", stop.checkpoint, unless)
        leave_group_at_exit()
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None
    except TrainingFailed as error:
        raise UserError(str(error)) from None
    leave_group_at_exit()
