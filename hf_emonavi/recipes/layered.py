"""Layered training: a list of stages, each a run of the LoRA or the full recipe on the result of the one before."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from hf_emonavi import console
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters, frozen
from hf_emonavi.models.base import locate
from hf_emonavi.recipes.run import execute
from hf_emonavi.runs.records import RESULTS
from hf_emonavi.training.job import Job, Stage, prepare
from hf_emonavi.training.options import LORA_DEFAULTS, LayeredOptions, LoraOptions, default_output_dir
from hf_emonavi.training.signals import StopRequest
from hf_emonavi.training.trainable import new_adapter

logger = logging.getLogger(__name__)

# These are the whole run's, and no stage can have its own.
SHARED_ONLY = ("model_name_or_path", "model_revision", "adapter", "output_dir")


@dataclasses.dataclass(frozen=True)
class Plan:
    """One stage, as the file describes it."""

    name: str
    recipe: str
    continues: bool  # It trains the earlier adapter itself, instead of a new one over it.
    replay: float
    values: dict[str, Any]


def plan_stages(shared: dict[str, Any], stages: list[dict[str, Any]]) -> list[Plan]:
    root = Path(shared.get("output_dir", default_output_dir("layered"))).expanduser()
    if "resume_from_checkpoint" in shared:
        raise UserError("A layered run takes no --resume_from_checkpoint: the same command continues it.")
    if shared.get("adapter") and not shared.get("model_name_or_path"):
        config = adapters.read_config(Path(locate(shared["adapter"])))
        shared = shared | {"model_name_or_path": config["base_model_name_or_path"]}
    plans: list[Plan] = []
    for own in map(dict, stages):
        name = own.pop("name")
        if not re.fullmatch(r"\w[\w .+-]{0,99}", name) or name.casefold() in [plan.name.casefold() for plan in plans]:
            raise UserError(
                f"Stage {name!r}: a stage's name is its folder's, so it must be unlike the others and have up to 100 "
                "letters, digits, spaces and '.+-_'."
            )
        if misplaced := [key for key in SHARED_ONLY if key in own]:
            raise UserError(f"Stage {name!r}: {misplaced[0]} belongs at the top of the file, not in a stage.")
        method = (shared | own).get("method", LayeredOptions.method)
        replay = (shared | own).get("replay", LayeredOptions.replay)
        if not 0 <= replay <= 100:
            raise UserError(f"Stage {name!r}: replay must be from 0 to 100; got {replay}.")
        recipe = (
            "full" if method == "full" or (method == "continue" and plans and plans[-1].recipe == "full") else "lora"
        )
        continues = method == "continue" and recipe == "lora" and bool(plans or shared.get("adapter"))
        # The shared LoRA settings are for new adapters, and a stage's own length replaces the shared one.
        unused = [*LORA_DEFAULTS] if recipe == "full" or continues else []
        unused += ["load_in_4bit"] * (recipe == "full") + ["max_steps"] * ("num_train_epochs" in own)
        unused += ["train_file", "train_weights", "dataset_name"] * bool(own.keys() & {"train_file", "dataset_name"})
        if recipe == "full" and (misplaced := [key for key in own if key in (*LORA_DEFAULTS, "load_in_4bit")]):
            raise UserError(f"Stage {name!r} trains whole weights, so it takes no {misplaced[0]}.")
        values = {key: value for key, value in shared.items() if key not in unused} | own
        values = {key: value for key, value in values.items() if key not in ("method", "replay", "adapter")}
        plans.append(Plan(name, recipe, continues, replay, values | {"output_dir": str(root / name)}))
    return plans


@contextlib.contextmanager
def _naming(plan: Plan) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"Stage {plan.name!r}: {error}") from None


def _check_all(plans: list[Plan], first_adapter: Path | None) -> None:
    """Find a mistake in the last stage before the first has trained."""
    jobs: list[Job] = []
    logging.disable(logging.INFO)  # Each stage reports on its data when its turn comes.
    try:
        for plan in plans:
            with _naming(plan):
                jobs.append(prepare(plan.recipe, plan.values, Stage(labels=jobs[0].task.labels if jobs else ())))
                if (first := jobs[0].task).peft_type != jobs[-1].task.peft_type:
                    raise UserError("either all stages classify, or none does.")
                if first.name != jobs[-1].task.name or (len(plans) > 1 and first.needs_reference):
                    raise UserError(f"training for {jobs[-1].task.title} cannot be one of these stages. Run it apart.")
        _check_adapters(plans, jobs, first_adapter)
    finally:
        logging.disable(logging.NOTSET)


def _check_adapters(plans: list[Plan], jobs: list[Job], first: Path | None) -> None:
    """Build each new adapter on a model without weights, and see that it can be added to the one under it."""
    last: Callable[[], adapters.Adapter] | None = None
    if first:
        last = functools.partial(adapters.read, first, jobs[0].skeleton)
    for plan, job in zip(plans, jobs, strict=True):
        if not isinstance(job.options, LoraOptions):
            last = None
        elif not plan.continues:
            with _naming(plan), torch.device("meta"):
                under, skeleton = last and last(), job.skeleton()
                model = new_adapter(skeleton, job, job.options, job.task.heads(skeleton, set()), under)
                last = functools.partial(adapters.of_model, model, f"the adapter of stage {plan.name!r}")
                if under:
                    frozen.check(under, last())


def run_stages(plans: list[Plan], first_adapter: str | None, request: StopRequest) -> Path:
    """Returns the folder of the last stage that ran."""
    weights: Path | None = None
    adapter = Path(locate(first_adapter)) if first_adapter else None
    _check_all(plans, adapter)
    done: dict[str, Job] = {}
    for plan in plans:
        logger.info("Stage %d of %d: %s", len(done) + 1, len(plans), plan.name)
        with _naming(plan):
            job = _prepare_stage(plan, done, weights, adapter)
            in_time = execute(job, request)
        done[plan.name] = job
        folder = Path(job.args.output_dir)
        weights, adapter = (folder, None) if plan.recipe == "full" else (weights, folder)
        logger.info("%s", on_first(lambda: _table(done)), extra={"output": True})
        if not in_time:
            break
    return folder


def _prepare_stage(plan: Plan, done: dict[str, Job], weights: Path | None, adapter: Path | None) -> Job:
    last = next(reversed(done.values()), None)
    stacked = plan.recipe == "lora" and not plan.continues
    stage = Stage(
        names=(*done, plan.name),
        weights=weights,
        under=adapter if stacked else None,
        earlier={name: job.corpus for name, job in done.items()},
        labels=last.task.labels if last else (),
        chat=any(job.train.kind() == "chat" for job in done.values()),
        replay=plan.replay if done else None,
    )
    return prepare(plan.recipe, plan.values | ({"adapter": str(adapter)} if adapter and not stacked else {}), stage)


def _table(done: dict[str, Job]) -> str:
    """The held-out loss on each stage's rows, by column, after each stage, by row."""
    rows = [["held-out loss", *(f"on {name}" for name in done)]]
    for name, job in done.items():
        results = json.loads(Path(job.args.output_dir, RESULTS).read_bytes())
        losses = [*results.get("earlier_stages", {}).values(), results["eval_loss"]]
        rows.append([f"after {name}", *(f"{loss:.4f}" for loss in losses)])
    return console.table(rows)
