"""Run a recipe from start to finish, or from wherever the same command left it."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_emonavi.errors import UserError
from hf_emonavi.recipes import identity
from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.ranks import on_first
from hf_emonavi.recipes.result import stage_result
from hf_emonavi.recipes.schedule import Schedule, plan_schedule
from hf_emonavi.recipes.signals import StopRequest
from hf_emonavi.recipes.trainable import build_model
from hf_emonavi.recipes.trainer import EmoNaviRecipeTrainer, RecipeTrainer
from hf_emonavi.runs import hub
from hf_emonavi.runs.folder import CHOICES, Past, RunFolder
from hf_emonavi.runs.records import RESULTS, Record, differences
from hf_emonavi.trainer import is_emonavi

logger = logging.getLogger(__name__)


def execute(job: Job, request: StopRequest) -> None:
    """Bring the job's folder to its finished state, from whichever it is in."""
    args, given, overwrite = job.args, job.given, job.options.overwrite_output_dir
    folder = RunFolder(Path(args.output_dir))
    named = Path(args.resume_from_checkpoint).expanduser() if args.resume_from_checkpoint else None
    on_first(folder.lock)
    try:
        record = on_first(lambda: identity.new_record(job))
        past = on_first(lambda: folder.survey(record.identity, named, overwrite))
        if earlier := past.latest():
            record = dataclasses.replace(record, batch=earlier.batch, teaches_eos=earlier.teaches_eos)
            identity.keep_batch(args, record.batch)
        if past.record and past.record.result_is_best:  # Training for longer must not replace it with a worse one.
            given = {"load_best_model_at_end": True} | given
            record = dataclasses.replace(record, result_is_best=given["load_best_model_at_end"])
        job = job.teaching_eos() if record.teaches_eos else job
        schedule = plan_schedule(args, given, job.corpus, record.batch["rows_per_step"])
        destination = hub.connect(folder.path, given) if given.get("push_to_hub") and args.process_index == 0 else None
        if on_first(lambda: _is_finished(past, schedule, folder, record)):
            logger.info("%s already holds the finished run. %s", folder.path, _how_to_go_on(folder.path, record))
        else:
            on_first(lambda: folder.require_room(continuing=past.record is not None))
            _train(job, schedule, folder, record, past, request)
        if destination:
            hub.upload(folder.path, destination)
    finally:
        folder.unlock()


def _results(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / RESULTS).read_bytes())) if (folder / RESULTS).is_file() else {}


def _how_to_go_on(folder: Path, record: Record) -> str:
    reason = str(_results(folder).get("stop_reason", ""))
    if record.stages:
        return reason
    keeps = ", and keeps this result unless it finds a better one" if record.result_is_best else ""
    return f"{reason} A larger --max_steps extends it{keeps}."


def _goal(schedule: Schedule) -> dict[str, Any]:
    return {"max_steps": schedule.max_steps, "auto_stop": schedule.auto_stop, "keep_best": schedule.keep_best}


def _is_finished(past: Past, schedule: Schedule, folder: RunFolder, record: Record) -> bool:
    """Whether the result is there already. Refuses a goal that cannot be reached without destroying something."""
    finished, files = (past.record.finished, past.record.files) if past.record else (None, {})
    if finished == _goal(schedule) and all((folder.path / name).exists() for name in files):
        return True
    if finished and record.stages and (changes := differences(finished, _goal(schedule))):
        raise UserError(f"it is finished, and its length has changed: {'; '.join(changes)}. Add a stage instead.")
    if past.checkpoint is None:
        if finished:
            raise UserError(f"{folder.path} holds a finished run, and no checkpoint to go on from. {CHOICES}")
    elif past.checkpoint.record.engine != record.engine:
        raise UserError(
            f"{past.checkpoint.path} was saved under {past.checkpoint.record.engine}, and cannot be continued "
            f"under {record.engine}. {CHOICES}"
        )
    elif past.checkpoint.step > schedule.max_steps:
        raise UserError(
            f"{past.checkpoint.path} is already past the {schedule.max_steps} steps of this command. {CHOICES}"
        )
    return False


def _train(job: Job, schedule: Schedule, folder: RunFolder, record: Record, past: Past, request: StopRequest) -> None:
    set_seed(job.args.seed)  # Trainer seeds too, but only after the adapter or the head has been drawn.
    kind = EmoNaviRecipeTrainer if is_emonavi(job.args.optim) else RecipeTrainer
    model = build_model(job, past.checkpoint.path if past.checkpoint else None)
    trainer = kind(model=model, job=job, schedule=schedule, record=record.stored(), start=past.checkpoint)
    if past.checkpoint:
        logger.info("Continuing from %s.", past.checkpoint.path)
    with request:
        metrics = trainer.train_until_stopped(request, lambda: folder.begin(record, job.options.overwrite_output_dir))
        results, finished = stage_result(trainer, metrics, job, schedule, record, folder.staging)
        results = on_first(lambda: _publish(folder, results, finished, schedule))
    trainer.accelerator.free_memory()
    logger.info("%s", results["stop_reason"])
    accuracy = f"; accuracy: {results['eval_accuracy']:.4f}" if job.corpus.labels else ""
    step, loss = results["result_step"], results["eval_loss"]
    logger.info("Saved step %d in %s. Held-out loss: %.4f%s.", step, folder.path, loss, accuracy)


def _publish(folder: RunFolder, results: dict[str, Any], record: Record, schedule: Schedule) -> dict[str, Any]:
    """Returns the results of what is in the folder afterwards."""
    earlier = _results(folder.path) if record.result_is_best and folder.holds_result() else None
    if earlier and earlier["eval_loss"] < results["eval_loss"] and earlier["result_step"] != results["result_step"]:
        folder.keep_result(_goal(schedule))
        return earlier | {"stop_reason": f"{results['stop_reason']} The earlier result is better, and stays."}
    folder.publish(dataclasses.replace(record, result_is_best=schedule.keep_best), _goal(schedule))
    return results
