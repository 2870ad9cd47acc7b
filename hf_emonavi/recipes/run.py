"""Run a recipe from start to finish, or from wherever the same command left it."""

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
from hf_emonavi.runs.folder import CHOICES, Past, RunFolder
from hf_emonavi.runs.hub import upload
from hf_emonavi.runs.records import differences
from hf_emonavi.trainer import is_emonavi

logger = logging.getLogger(__name__)


def execute(job: Job, request: StopRequest) -> None:
    """Bring the job's folder to its finished state, from whichever it is in."""
    args = job.args
    folder = RunFolder(Path(args.output_dir))
    named = Path(args.resume_from_checkpoint).expanduser() if args.resume_from_checkpoint else None
    on_first(folder.lock)
    try:
        record = on_first(lambda: identity.new_record(job))
        overwrite = job.options.overwrite_output_dir
        past = on_first(lambda: folder.survey(record["identity"], named, overwrite))
        if earlier := (past.checkpoint.marker if past.checkpoint else past.record):
            record["batch"] = earlier["batch"]
            identity.keep_batch(args, record["batch"])
        schedule = plan_schedule(args, job.given, job.corpus, record["batch"]["rows_per_step"])
        if on_first(lambda: _is_finished(past, schedule, folder, record)):
            hint = "" if job.stage.names else " A larger --max_steps extends it."
            logger.info("%s already holds the finished run.%s", folder.path, hint)
        else:
            _train(job, schedule, folder, record, past, request)
        if job.given.get("push_to_hub"):
            on_first(lambda: upload(folder.path, job.given))
    finally:
        folder.unlock()


def _goal(schedule: Schedule) -> dict[str, Any]:
    return {"max_steps": schedule.max_steps, "auto_stop": schedule.auto_stop, "keep_best": schedule.keep_best}


def _is_finished(past: Past, schedule: Schedule, folder: RunFolder, record: dict[str, Any]) -> bool:
    """Whether the result is there already. Refuses a goal that cannot be reached without destroying something."""
    finished, files = (past.record["finished"], past.record.get("files", [])) if past.record else (None, [])
    if finished == _goal(schedule) and all((folder.path / name).exists() for name in files):
        return True
    if finished and record["stages"] and (changes := differences(finished, _goal(schedule))):
        raise UserError(f"it is finished, and its length has changed: {'; '.join(changes)}. Add a stage instead.")
    if past.checkpoint is None:
        if finished:
            raise UserError(f"{folder.path} holds a finished run, and no checkpoint to go on from. {CHOICES}")
    elif past.checkpoint.marker["engine"] != record["engine"]:
        raise UserError(
            f"{past.checkpoint.path} was saved under {past.checkpoint.marker['engine']}, and cannot be continued "
            f"under {record['engine']}. {CHOICES}"
        )
    elif past.checkpoint.step > schedule.max_steps:
        raise UserError(
            f"{past.checkpoint.path} is already past the {schedule.max_steps} steps of this command. {CHOICES}"
        )
    return False


def _train(
    job: Job, schedule: Schedule, folder: RunFolder, record: dict[str, Any], past: Past, request: StopRequest
) -> None:
    set_seed(job.args.seed)  # Trainer seeds too, but only after the adapter or the head has been drawn.
    kind = EmoNaviRecipeTrainer if is_emonavi(job.args.optim) else RecipeTrainer
    trainer = kind(model=build_model(job), job=job, schedule=schedule, record=record, start=past.checkpoint)
    if past.checkpoint:
        logger.info("Continuing from %s.", past.checkpoint.path)
    with request:
        metrics = trainer.train_until_stopped(request, lambda: folder.begin(record, job.options.overwrite_output_dir))
        results, finished = stage_result(trainer, metrics, job, schedule, record, folder.staging)
        on_first(lambda: folder.publish(finished, _goal(schedule)))
    trainer.accelerator.free_memory()
    logger.info("%s", results["stop_reason"])
    accuracy = f"; accuracy: {results['eval_accuracy']:.4f}" if job.corpus.labels else ""
    step, loss = results["result_step"], results["eval_loss"]
    logger.info("Saved step %d in %s. Held-out loss: %.4f%s.", step, folder.path, loss, accuracy)
