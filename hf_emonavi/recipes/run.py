"""One run of the LoRA or the full recipe, from its start or from wherever an earlier command left it."""

import dataclasses
import functools
import json
import logging
import shlex
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from transformers import TrainerState, set_seed

from hf_emonavi import console
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.errors import UserError
from hf_emonavi.runs import checkpoints, hub
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.runs.evaluation import comparison
from hf_emonavi.runs.folder import CHOICES, Past, RunFolder
from hf_emonavi.runs.records import BEFORE, REPORT, RESULTS, STATE, Record, differences, own_record
from hf_emonavi.trainer import card_section
from hf_emonavi.training import earlier
from hf_emonavi.training.identity import new_record
from hf_emonavi.training.job import Job
from hf_emonavi.training.progress import Progress, show_plan
from hf_emonavi.training.result import Outcome, Result, write_result
from hf_emonavi.training.scoring import Scorer
from hf_emonavi.training.signals import StopRequest
from hf_emonavi.training.trainable import build_model
from hf_emonavi.training.trainer import RecipeTrainer
from hf_emonavi.training.validator import Validation, Weights

logger = logging.getLogger(__name__)

CUT_SHORT = {"out_of_time": True}  # In place of a goal, for a result that the same command goes on from.


def execute(job: Job, request: StopRequest, take_steps: bool = True) -> bool:
    """Bring the job's folder to a result, with or without more steps. Returns False if that result is cut short."""
    args, folder = job.args, RunFolder(Path(job.args.output_dir))
    named = Path(args.resume_from_checkpoint).expanduser() if args.resume_from_checkpoint else None
    on_first(folder.lock)
    try:
        record = on_first(lambda: new_record(job))
        past = on_first(lambda: folder.survey(record.identity, named, job.options.overwrite_output_dir))
        record = dataclasses.replace(record, result_is_best=bool(past.record and past.record.result_is_best))
        destination = (
            hub.connect(folder.path, job.given) if job.given.get("push_to_hub") and args.process_index == 0 else None
        )
        if take_steps and on_first(lambda: _is_finished(job, past, folder)):
            logger.info("%s already holds the finished run. %s", folder.path, _how_to_go_on(folder.path, record))
        else:
            on_first(lambda: folder.require_room(continuing=past.record is not None))
            with request:
                outcome = _train(job, record, folder, past.checkpoint, request) if take_steps else _so_far(past, folder)
                clear_device_cache(garbage_collection=True)  # So that two models are never held at once.
                result = write_result(job, outcome, record, folder.staging)
                on_first(lambda: _publish(job, folder, result, outcome.cut_short))
            _summarise(job, result, folder.path, request.again if outcome.cut_short else None)
        if destination:
            hub.upload(folder.path, destination)
        return on_first(lambda: (own_record(folder.path) or record).finished != CUT_SHORT)
    finally:
        folder.unlock()


def _train(job: Job, record: Record, folder: RunFolder, start: Checkpoint | None, request: StopRequest) -> Outcome:
    set_seed(job.args.seed)  # Trainer seeds too, but only after the adapter or the head has been drawn.
    model = build_model(job, start.path if start else None)
    show_plan(job, model)
    validation = earlier.validation_of(start, folder.work) if start else Validation()
    if start:
        logger.info("Continuing from %s.", start.path)
        if not job.engine.sharded:  # The model is still as it began, and an earlier release may not have scored it.
            scorer = Scorer.of(
                model.to(job.args.device), job.task, job.base.tokenizer, job.judge, job.args.mixed_precision, pack=False
            )
            validation.measure_start(job, scorer)
    trainer = RecipeTrainer(job, model, record, start, request)
    Progress(job).replace_stock(trainer)
    try:
        begin = functools.partial(folder.begin, record, job.options.overwrite_output_dir)
        weights, metrics = trainer.run(validation, folder.work, begin)
    except ValueError as error:
        if trainer.begun:
            raise
        raise UserError(f"Cannot start training: {error}") from None
    trained = trainer.state.global_step > (start.step if start else 0)
    outcome = Outcome(
        weights,
        folder.work / str(weights.step),
        validation,
        trainer.state,
        trainer.stop_reason(),
        card_section(trainer),
        job.args.world_size,
        cut_short=trainer.out_of_time,
        timing={key: metrics[key] for key in ("train_loss", "train_runtime") if trained},
    )
    trainer.accelerator.free_memory()
    return outcome


def _so_far(past: Past, folder: RunFolder) -> Outcome:
    """The best weights of the latest checkpoint, or its own if it has none."""
    if (start := past.checkpoint) is None:
        raise UserError(f"{folder.path} has no whole checkpoint, so there are no weights to finish it with.")
    validation = earlier.validation_of(start, folder.work)
    weights = validation.best or Weights(start.step, None)
    if not validation.best:
        checkpoints.link_model(start.path, folder.work / str(start.step))
    return Outcome(
        weights,
        folder.work / str(weights.step),
        validation,
        TrainerState.load_from_json(str(start.path / STATE)),
        f"Finished by hand at step {start.step}.",
        start.marker.get("optimizer", ""),
        start.marker.get("processes", 1),
        cut_short=True,
    )


def _goal(job: Job) -> dict[str, Any]:
    schedule = job.schedule
    length = {"max_steps": schedule.max_steps, "epochs": job.given.get("num_train_epochs")}
    return length | {"auto_stop": schedule.stopped_by is not None, "keep_best": schedule.keeps == "best"}


def _is_finished(job: Job, past: Past, folder: RunFolder) -> bool:
    """Whether the result is there already. Refuses a goal that cannot be reached without destroying something."""
    record, checkpoint, goal = past.record or Record(), past.checkpoint, _goal(job)
    if job.stage.names and job.args.max_steps < 0:  # Its steps then depend on the rows that are replayed.
        del goal["max_steps"]
    reached = record.finished not in (None, CUT_SHORT)
    changes = differences(record.finished or {}, goal)
    if reached and not changes and all((folder.path / name).exists() for name in record.files):
        return True
    if reached and changes and job.stage.names:
        raise UserError(f"it is finished, and its length has changed: {'; '.join(changes)}. Add a stage instead.")
    if checkpoint is None and record.finished:
        raise UserError(f"{folder.path} holds a finished run, and no checkpoint to go on from. {CHOICES}")
    if checkpoint and checkpoint.record.engine != job.engine.name:
        raise UserError(
            f"{checkpoint.path} was saved under {checkpoint.record.engine}, and cannot be continued under "
            f"{job.engine.name}. {CHOICES}"
        )
    if checkpoint and checkpoint.step > job.schedule.max_steps:
        raise UserError(
            f"{checkpoint.path} is already past the {job.schedule.max_steps} steps of this command. {CHOICES}"
        )
    return False


def _how_to_go_on(folder: Path, record: Record) -> str:
    reason = str(json.loads((folder / RESULTS).read_bytes()).get("stop_reason", ""))
    if record.stages:
        return reason
    keeps = ", and keeps this result unless it finds a better one" if record.result_is_best else ""
    return f"{reason} A larger --max_steps extends it{keeps}."


def _publish(job: Job, folder: RunFolder, result: Result, cut_short: bool) -> None:
    # What was cut short is replaced by what the same command would have given without a pause.
    is_best = result.record.result_is_best if cut_short else job.schedule.keeps == "best"
    folder.publish(dataclasses.replace(result.record, result_is_best=is_best), CUT_SHORT if cut_short else _goal(job))
    if not cut_short:
        (folder.path / BEFORE).unlink(missing_ok=True)


def _summarise(job: Job, result: Result, folder: Path, again: str | None) -> None:
    logger.info("%s", result.numbers["stop_reason"])
    logger.info("\n%s\n", console.table(comparison(result.before, result.after, ("before", "after"))))
    logger.info("Saved step %d in %s. Plots and answers: %s", result.numbers["result_step"], folder, folder / REPORT)
    if again:
        logger.info("To go on from here: %s", again)
    if result.mismatch:
        raise UserError(f"The result in {folder} is not the model that was trained: {result.mismatch}. All is kept.")
    if not (result.verdict.improved and result.verdict.useful):
        logger.warning("%s", result.verdict.sentence)
        return
    name, chats = shlex.quote(str(folder)), job.is_chat() and job.task.auto == "CausalLM"
    pair = " --pair TEXT" * (job.task.name == "pair_classification")
    logger.info("%s", result.verdict.sentence)
    logger.info("Try it: %s", f"emonavi chat {name}" if chats else f"emonavi generate {name} --prompt TEXT{pair}")
    if job.recipe == "lora":
        logger.info("To serve it: emonavi merge %s --fold --output_dir %s", name, shlex.quote(f"{folder}-whole"))
