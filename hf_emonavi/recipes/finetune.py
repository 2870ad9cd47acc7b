"""`hf_emonavi.finetune()`: a recipe as one call. The commands `lora`, `full` and `layered` do the same."""

import contextlib
import json
import logging
import os
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hf_emonavi import console
from hf_emonavi.data.in_memory import as_files
from hf_emonavi.engines.ranks import leave_group_at_exit
from hf_emonavi.errors import UserError
from hf_emonavi.models.base import commit_of
from hf_emonavi.recipes.layered import plan_stages, run_stages
from hf_emonavi.recipes.run import execute
from hf_emonavi.runs.checkpoints import Unwritable
from hf_emonavi.runs.records import RESULTS, last_stage, own_record, record_of
from hf_emonavi.trainer import TrainingFailed
from hf_emonavi.training.job import Stage, prepare
from hf_emonavi.training.options import RECIPES, default_output_dir, from_keywords, parse, stages_from_keywords
from hf_emonavi.training.signals import Interrupted, StopRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A result: its folder, and its `all_results.json`. For a layered run, those of the last stage."""

    path: Path
    metrics: dict[str, Any]

    @classmethod
    def of(cls, path: Path) -> "Run":
        return cls(path, json.loads((path / RESULTS).read_bytes()))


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
            `eval_file`, and a stage's `train_file`, take anything that `data` does, and `metric` a function.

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
    again = "make the same call" + " with overwrite_output_dir=False" * bool(flags.get("overwrite_output_dir"))
    with console.showing_log(), console.quiet_libraries():
        if method == "layered":
            return run_recipe(
                method, *stages_from_keywords(_with_files(flags), list(map(_with_files, stages or ()))), again
            )
        return run_recipe(method, from_keywords(method, _with_files(flags)), None, again)


def run_recipe(recipe: str, values: dict[str, Any], stages: list[dict[str, Any]] | None, again: str) -> Run:
    """`values` are the flags that were given, and `again` says how to go on with the run if it is stopped."""
    request = StopRequest(again)
    with _token(values), _ending(again):
        if stages is None:
            job = prepare(recipe, values | _begun_revision(recipe, values), Stage())
            execute(job, request)
            path = Path(job.args.output_dir)
        else:
            first = plan_stages(values, stages)[0]
            values = values | _begun_revision(first.recipe, first.values | {"adapter": values.get("adapter")})
            path = run_stages(plan_stages(values, stages), values.get("adapter"), request)
    return Run.of(path)


def finish(folder: Path, argv: Sequence[str]) -> Run:
    """Make the best weights so far the result. The job is built from the run's record, with these flags on top."""
    folder = last_stage(folder, finished=False)
    if (record := own_record(folder)) is None or record.identity.recipe not in RECIPES:
        raise UserError(f"{folder} holds no run of the recipes.")
    if record.finished:
        logger.info("%s already holds its result.", folder)
        return Run.of(folder)
    recipe = str(record.identity.recipe)
    values = record.settings | parse(recipe, argv) | {"output_dir": str(folder)}
    if not values.keys() & {"train_file", "dataset_name"}:
        raise UserError(f"An earlier release began {folder}, and did not record its flags. Give them after the folder.")
    again = "repeat the command that began the run, leaving out any --overwrite_output_dir"
    stage = Stage()
    if record.stages:
        weights = None if record.base_name == values["model_name_or_path"] else Path(str(record.base_name))
        under = Path(str(record.began_from)) if record.identity.frozen_adapter else None
        stage = Stage(
            tuple(record.stages), weights, under, {}, tuple(record.labels), bool(record.chat), record.identity.replay
        )
    with console.quiet_libraries():
        job = prepare(recipe, values | _begun_revision(recipe, values), stage)
        execute(job, StopRequest(again), take_steps=False)
    return Run.of(folder)


def _begun_revision(recipe: str, values: dict[str, Any]) -> dict[str, str]:
    """The commit of a Hub model that the run, or its adapter, began with. A later commit is another model."""
    own = None if values.get("overwrite_output_dir") else values.get("output_dir", default_output_dir(recipe))
    folders = [] if values.get("model_revision") else [values.get("resume_from_checkpoint"), own, values.get("adapter")]
    for folder in filter(None, folders):
        if commit := commit_of(record_of(Path(folder).expanduser()).base, values.get("model_name_or_path", "")):
            return {"model_revision": commit}
    return {}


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
def _ending(again: str) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        logger.info("Interrupted, and saved as %s. To go on from here: %s", stop.checkpoint, again)
        logger.info("To take the best weights so far: emonavi finish %s", shlex.quote(str(stop.checkpoint.parent)))
        leave_group_at_exit()
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None
    except Unwritable as error:
        raise UserError(
            f"{error}\nIf the disk is full, make room. To go on from the last whole checkpoint: {again}"
        ) from None
    except TrainingFailed as error:
        raise UserError(str(error)) from None
    leave_group_at_exit()
