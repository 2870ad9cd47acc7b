"""Run a recipe from start to finish, or from wherever the same command left it."""

import dataclasses
import functools
import json
import logging
import shlex
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import set_seed

from hf_emonavi import console
from hf_emonavi.data.digests import digest
from hf_emonavi.data.tokens import take
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.errors import UserError
from hf_emonavi.recipes.baseline import Baseline
from hf_emonavi.recipes.task_trainer import trainer_class
from hf_emonavi.runs import hub
from hf_emonavi.runs.evaluation import comparison
from hf_emonavi.runs.folder import CHOICES, Past, RunFolder
from hf_emonavi.runs.records import REPORT, RESULTS, Record, differences, own_record
from hf_emonavi.training import identity
from hf_emonavi.training.job import Job
from hf_emonavi.training.progress import Progress, TimeLimit, show_plan
from hf_emonavi.training.result import Result, stage_result
from hf_emonavi.training.schedule import Schedule, plan_schedule
from hf_emonavi.training.signals import StopRequest
from hf_emonavi.training.trainable import build_model

logger = logging.getLogger(__name__)

OUT_OF_TIME = {"out_of_time": True}  # In place of a goal, for a result that the same command goes on from.


def execute(job: Job, request: StopRequest) -> bool:
    """Bring the job's folder to its finished state, from whichever it is in. Returns False if time ran out."""
    args, given, overwrite = job.args, job.given, job.options.overwrite_output_dir
    folder = RunFolder(Path(args.output_dir))
    named = Path(args.resume_from_checkpoint).expanduser() if args.resume_from_checkpoint else None
    on_first(folder.lock)
    try:
        record = on_first(lambda: identity.new_record(job))
        past = on_first(lambda: folder.survey(record.identity, named, overwrite))
        if earlier := past.latest():
            record = dataclasses.replace(
                record, batch=earlier.batch, teaches_eos=earlier.teaches_eos, replays_seen=earlier.replays_seen
            )
            identity.keep_batch(args, record.batch)
        if past.record and past.record.result_is_best:  # Training for longer must not replace it with a worse one.
            given = {"load_best_model_at_end": True} | given
            record = dataclasses.replace(record, result_is_best=given["load_best_model_at_end"])
        job = job.teaching_eos() if record.teaches_eos else job
        guided_by = past.checkpoint.marker.get("guide", {}).get("rows") if past.checkpoint else None
        schedule = plan_schedule(args, given, job.corpus, record.batch["rows_per_step"], guided_by)
        destination = hub.connect(folder.path, given) if given.get("push_to_hub") and args.process_index == 0 else None
        if on_first(lambda: _is_finished(past, schedule, folder, record)):
            logger.info("%s already holds the finished run. %s", folder.path, _how_to_go_on(folder.path, record))
        else:
            on_first(lambda: folder.require_room(continuing=past.record is not None))
            _train(job, schedule, folder, record, past, request)
        if destination:
            hub.upload(folder.path, destination)
        return on_first(lambda: (own_record(folder.path) or record).finished != OUT_OF_TIME)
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


def _layout(record: Record) -> str:
    """The engine without its number of processes, as a checkpoint suits any."""
    return str(record.engine).partition(" on ")[0]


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
    elif _layout(past.checkpoint.record) != _layout(record):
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
    start = past.checkpoint.path if past.checkpoint else None
    model = build_model(job, start)
    show_plan(job, model, identity.engine(job.args))
    job, schedule = _with_start(job, schedule, model)
    trainer = trainer_class(job)(model=model, job=job, schedule=schedule, record=record.stored(), start=past.checkpoint)
    Progress(ceiling=schedule.auto_stop, bar=not job.given.get("disable_tqdm")).replace_stock(trainer)
    baseline = Baseline(trainer, job, start)
    limit = TimeLimit(request.began + (job.options.seconds() or 0), trainer.accelerator)
    if job.options.time_limit:
        trainer.add_callback(limit)
    if start:
        logger.info("Continuing from %s.", start)
    with request:
        begin = functools.partial(folder.begin, record, job.options.overwrite_output_dir)
        metrics = trainer.train_until_stopped(request, begin, baseline)
        result = stage_result(trainer, metrics, job, schedule, record, baseline, limit.reached, folder.staging)
        published = on_first(
            lambda: _publish(folder, result, schedule, OUT_OF_TIME if limit.reached else _goal(schedule))
        )
    trainer.accelerator.free_memory()
    logger.info("%s", result.numbers["stop_reason"])
    if published:
        _summarise(job, result, folder.path)
    else:
        logger.info("The earlier result in %s is better, and stays.", folder.path)


def _with_start(job: Job, schedule: Schedule, model: Any) -> tuple[Job, Schedule]:
    """Give the examples that the schedule has chosen the task's notes too."""
    noted = job.with_start(model)
    if noted is job:
        return job, schedule
    names, held_out = job.corpus.held_out.column_names, noted.corpus.held_out
    places = {digest([example]): at for at, example in enumerate(held_out.select_columns(names))}

    def same(chosen: Dataset) -> Dataset:
        return take(held_out, [places[digest([example])] for example in chosen])

    guidance = schedule.guidance and dataclasses.replace(schedule.guidance, rows=same(schedule.guidance.rows))
    unwatched = schedule.unwatched and same(schedule.unwatched)
    return noted, dataclasses.replace(schedule, watched=same(schedule.watched), unwatched=unwatched, guidance=guidance)


def _publish(folder: RunFolder, result: Result, schedule: Schedule, goal: dict[str, Any]) -> bool:
    """Unless the folder has a better result of the same run."""
    earlier, now = (
        _results(folder.path) if result.record.result_is_best and folder.holds_result() else None,
        result.numbers,
    )
    if earlier and earlier["eval_loss"] < now["eval_loss"] and earlier["result_step"] != now["result_step"]:
        folder.keep_result(goal)
        return False
    # What time cut short is replaced by what the same command would have given without a limit.
    folder.publish(dataclasses.replace(result.record, result_is_best=schedule.keep_best and goal != OUT_OF_TIME), goal)
    return True


def _summarise(job: Job, result: Result, folder: Path) -> None:
    logger.info("\n%s\n", console.table(comparison(result.before, result.after, ("before", "after"))))
    if result.before and result.before.loss < result.after.loss:
        logger.warning(
            "Training did not help: the held-out loss went from %.4f to %.4f.", result.before.loss, result.after.loss
        )
    logger.info("Saved step %d in %s. Plots and answers: %s", result.numbers["result_step"], folder, folder / REPORT)
    name = shlex.quote(str(folder))
    chats = job.is_chat() and job.task.auto == "CausalLM"
    pair = " --pair TEXT" * (job.task.name == "pair_classification")
    logger.info("Try it: %s", f"emonavi chat {name}" if chats else f"emonavi generate {name} --prompt TEXT{pair}")
    if job.recipe == "lora":
        logger.info("To serve it: emonavi merge %s --fold --output_dir %s", name, shlex.quote(f"{folder}-whole"))
