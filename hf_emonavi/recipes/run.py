"""Run a recipe from start to finish, or from wherever the same command left it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed

from hf_emonavi.data.batches import Collator
from hf_emonavi.data.errors import UserError
from hf_emonavi.recipes import identity
from hf_emonavi.recipes.arguments import build_arguments
from hf_emonavi.recipes.corpus import Corpus, build_corpus, read_sources
from hf_emonavi.recipes.folder import CHOICES, Past, RunFolder
from hf_emonavi.recipes.hub import upload
from hf_emonavi.recipes.models import BaseModel
from hf_emonavi.recipes.options import parse
from hf_emonavi.recipes.ranks import leave_group_at_exit, on_first
from hf_emonavi.recipes.result import stage_result
from hf_emonavi.recipes.schedule import Schedule, plan_schedule
from hf_emonavi.recipes.signals import StopRequest
from hf_emonavi.recipes.trainer import EmoNaviRecipeTrainer, Interrupted, RecipeTrainer
from hf_emonavi.trainer import is_emonavi

logger = logging.getLogger(__name__)


def run(recipe: str, argv: Sequence[str]) -> int:
    """Run `lora` or `full` with these flags, and return the exit status. All input is checked before any weights."""
    request = StopRequest()  # Made first, to know the launcher even if it dies while the model loads.
    options, given = parse(recipe, argv)
    args = build_arguments(recipe, given)
    with args.main_process_first(desc="reading the data"):
        train, held_out = read_sources(options)
        base = BaseModel(options)
        corpus = build_corpus(train, held_out, base.tokenizer, base.max_length())

    folder = RunFolder(Path(args.output_dir))
    if base.is_local and Path(base.name).resolve().is_relative_to(folder.path.resolve()):
        raise UserError(f"--output_dir {folder.path} holds the model to be trained. Choose another.")
    named = Path(args.resume_from_checkpoint).expanduser() if args.resume_from_checkpoint else None
    status = 0
    on_first(folder.lock)
    try:
        record: dict[str, Any] = {
            "identity": on_first(lambda: identity.describe(recipe, base, train, held_out, args, given)),
            "engine": identity.engine(args),
            "batch": identity.batch_layout(args),
            "chat": train.is_chat(),
        }
        past = on_first(
            lambda: folder.survey(record["identity"], record["engine"], named, options.overwrite_output_dir)
        )
        if past.checkpoint:
            record["batch"] = past.checkpoint.marker["batch"]
            identity.keep_batch(args, record["batch"])
        schedule = plan_schedule(args, given, corpus, record["batch"]["rows_per_step"])
        if on_first(lambda: _is_finished(past, schedule, folder)):
            logger.info("%s already holds the finished run. A larger --max_steps extends it.", folder.path)
        else:
            _train(args, base, corpus, schedule, folder, record, past, request)
        if given.get("push_to_hub"):
            on_first(lambda: upload(folder.path, given))
    except Interrupted as stop:
        unless = " without --overwrite_output_dir" if options.overwrite_output_dir else ""
        logger.info("Interrupted, and saved as %s. The same command%s continues.", stop.checkpoint, unless)
        status = 128 + stop.signal
    finally:
        folder.unlock()
    leave_group_at_exit()
    return status


def _goal(schedule: Schedule) -> dict[str, Any]:
    return {"max_steps": schedule.max_steps, "auto_stop": schedule.auto_stop, "keep_best": schedule.keep_best}


def _is_finished(past: Past, schedule: Schedule, folder: RunFolder) -> bool:
    """Whether the result is there already. Refuses a goal that could only be reached by destroying it."""
    finished, files = (past.record["finished"], past.record.get("files", [])) if past.record else (None, [])
    if finished == _goal(schedule) and all((folder.path / name).exists() for name in files):
        return True
    if finished and past.checkpoint is None:
        raise UserError(f"{folder.path} holds a finished run, and no checkpoint to go on from. {CHOICES}")
    if past.checkpoint and past.checkpoint.step > schedule.max_steps:
        raise UserError(
            f"{past.checkpoint.path} is already past the {schedule.max_steps} steps of this command. {CHOICES}"
        )
    return False


def _train(
    args: TrainingArguments,
    base: BaseModel,
    corpus: Corpus,
    schedule: Schedule,
    folder: RunFolder,
    record: dict[str, Any],
    past: Past,
    request: StopRequest,
) -> None:
    set_seed(args.seed)  # Trainer seeds too, but only after the adapter has been drawn.
    model = base.load(args)
    pad_token_id = base.tokenizer.pad_token_id
    trainer = (EmoNaviRecipeTrainer if is_emonavi(args.optim) else RecipeTrainer)(
        model=model,
        args=args,
        train_dataset=corpus.train,
        eval_dataset=schedule.watched,
        processing_class=base.tokenizer,
        data_collator=Collator(base.tokenizer.eos_token_id if pad_token_id is None else pad_token_id),
        schedule=schedule,
        run=record,
        start=past.checkpoint,
    )
    if past.checkpoint:
        logger.info("Continuing from %s.", past.checkpoint.path)
    with request:
        metrics = trainer.train_until_stopped(request, lambda: folder.begin(record, base.options.overwrite_output_dir))
        results = stage_result(trainer, metrics, base, corpus, schedule, folder.staging)
        on_first(lambda: folder.publish(record, _goal(schedule)))
    logger.info("%s", results["stop_reason"])
    logger.info("Saved step %d in %s. Held-out loss: %.4f.", results["result_step"], folder.path, results["eval_loss"])
