"""Evaluate and write what a finished run leaves."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from hf_emonavi.recipes.card import render_card
from hf_emonavi.recipes.corpus import Corpus
from hf_emonavi.recipes.folder import RESULTS
from hf_emonavi.recipes.models import BaseModel
from hf_emonavi.recipes.ranks import on_first
from hf_emonavi.recipes.schedule import Schedule, by_length
from hf_emonavi.recipes.trainer import RecipeTrainer
from hf_emonavi.trainer import card_section

logger = logging.getLogger(__name__)


def stage_result(
    trainer: RecipeTrainer, metrics: dict[str, float], base: BaseModel, corpus: Corpus, schedule: Schedule, path: Path
) -> dict[str, Any]:
    """Write the model, tokenizer, state, results and card into `path`, and return the results."""
    state = trainer.state
    # Read before the last evaluation, which the stop rule would take for part of the run.
    reason = _why_it_ended(trainer, schedule)
    section = card_section(trainer)
    step = state.best_global_step if schedule.keep_best and state.best_global_step else state.global_step

    known = {entry["step"]: entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry}
    if known.keys() >= {0, step} and known[0] < known[step]:
        logger.warning("Training did not help: the held-out loss went from %.4f to %.4f.", known[0], known[step])
    if step in known and step > trainer.first_step and len(schedule.watched) == len(corpus.held_out):
        loss = known[step]
    else:
        loss = trainer.evaluate(by_length(corpus.held_out))["eval_loss"]
    results = {
        "eval_loss": loss,
        "steps": state.global_step,
        "epoch": state.epoch,
        "result_step": step,
        "stop_reason": reason,
        "train_examples": len(corpus.train),
        "eval_examples": len(corpus.held_out),
    }
    if state.global_step > trainer.first_step:  # A command that only finishes writing has trained on nothing.
        results |= {key: metrics[key] for key in ("train_loss", "train_runtime")}

    trainer.save_result(path)

    def write_the_rest() -> None:
        (path / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # A pickle, with local paths in it.
        state.save_to_json(str(path / TRAINER_STATE_NAME))
        (path / RESULTS).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        (path / "README.md").write_text(render_card(base, trainer.args, results, section), encoding="utf-8")

    on_first(write_the_rest)
    return results


def _why_it_ended(trainer: RecipeTrainer, schedule: Schedule) -> str:
    step = trainer.state.global_step
    if reason := trainer.stop_reason():
        return f"Stopped automatically at step {step}: {reason}."
    if schedule.open_ended:
        return f"Stopped at step {step}, the ceiling of {trainer.args.num_train_epochs:g} epochs."
    return f"Stopped at step {step}, the length that was asked for."
