"""Evaluate and write what a finished run leaves."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from hf_emonavi.engines.ranks import on_first
from hf_emonavi.models import adapters, vision
from hf_emonavi.recipes import moments
from hf_emonavi.recipes.baseline import Baseline
from hf_emonavi.runs import report
from hf_emonavi.runs.card import last_part
from hf_emonavi.runs.evaluation import Evaluation
from hf_emonavi.runs.records import EVALUATION, LABELS, RESULTS, Record
from hf_emonavi.trainer import card_section
from hf_emonavi.training import card
from hf_emonavi.training.job import Job
from hf_emonavi.training.options import LoraOptions
from hf_emonavi.training.schedule import Schedule, by_length
from hf_emonavi.training.trainer import RecipeTrainer, writing


@dataclass(frozen=True)
class Result:
    numbers: dict[str, Any]  # all_results.json
    before: Evaluation | None  # A run that an earlier release began has none.
    after: Evaluation
    record: Record  # With this run in its history.


def stage_result(
    trainer: RecipeTrainer,
    metrics: dict[str, float],
    job: Job,
    schedule: Schedule,
    record: Record,
    baseline: Baseline,
    out_of_time: bool,
    path: Path,
) -> Result:
    """Write all of the result into `path`."""
    section = card_section(trainer)
    results, after = _measure(trainer, metrics, job, schedule, baseline, out_of_time)
    before = baseline.before()
    record = dataclasses.replace(record, history=[*record.history, _history_line(job, results)])

    def write_the_rest() -> None:
        (path / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # A pickle, with local paths in it.
        if job.stage.under:
            new = adapters.read(path, job.skeleton)
            layers = adapters.add([adapters.read(job.stage.under, job.skeleton), new], [1, 1])
            adapters.write(adapters.Adapter(new.config, layers, new.whole), path)
        if trainer.model.can_generate():  # PEFT saves none.
            trainer.model.generation_config.save_pretrained(path)
        if vision.sees_images(job.base.config):
            vision.copy_processor(job.base.name, job.base.revision, path)
        if job.corpus.labels:
            _write_json(path / LABELS, job.corpus.labels)
        _write_json(path / RESULTS, results)
        _write_json(
            path / EVALUATION, {"before": before and dataclasses.asdict(before), "after": dataclasses.asdict(after)}
        )
        trainer.state.save_to_json(str(path / TRAINER_STATE_NAME))
        (path / "README.md").write_text(card.run_card(job, results, before, after, record, section), encoding="utf-8")
        folder = path.parent.absolute()
        stages = [(name, folder.parent / name) for name in job.stage.names[:-1]] + [(folder.name, path)]
        report.write([report.Run(folder.name, stages)], path / report.FILE)

    with writing(path):
        trainer.save_result(path)
        if job.stage.names:
            moments.save(trainer, path)
        on_first(write_the_rest)
    return Result(results, before, after, record)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _measure(
    trainer: RecipeTrainer,
    metrics: dict[str, float],
    job: Job,
    schedule: Schedule,
    baseline: Baseline,
    out_of_time: bool,
) -> tuple[dict[str, Any], Evaluation]:
    state, corpus = trainer.state, job.corpus
    reason = _why_it_ended(trainer, schedule)
    if out_of_time:
        reason = f"Stopped at step {state.global_step}, the time limit. The same command goes on from there."
    step = trainer.result_step
    after, before = baseline.measure(step), baseline.before()
    if not (step in trainer.looks and step > 0 and schedule.unwatched is None):  # Or else the log has it already.
        accuracy = {f"eval_{name}": value for name, value in after.findings.scores.items() if name == "accuracy"}
        trainer.log({"eval_loss": after.loss, **accuracy})
    results = {
        **{f"eval_{name}": value for name, value in after.numbers().items()},
        **{f"base_{name}": value for name, value in (before.numbers() if before else {}).items()},
        "steps": state.global_step,
        "epoch": state.epoch,
        "result_step": step,
        "stop_reason": reason,
        "train_examples": len(corpus.train),
        "eval_examples": len(corpus.held_out),
    }
    if state.global_step > trainer.first_step:  # A command that only finishes writing has trained on nothing.
        results |= {key: metrics[key] for key in ("train_loss", "train_runtime")}
    if earlier := job.stage.held_out:
        results["earlier_stages"] = {
            name: trainer.score(by_length(examples)).means()["loss"] for name, examples in earlier.items()
        }
    return results, after


def _why_it_ended(trainer: RecipeTrainer, schedule: Schedule) -> str:
    step = trainer.state.global_step
    if reason := trainer.stop_reason():
        return f"Stopped automatically at step {step}: {reason}."
    if schedule.open_ended:
        return f"Stopped at step {step}, the ceiling of {trainer.args.num_train_epochs:g} epochs."
    return f"Stopped at step {step}, the length that was asked for."


def _history_line(job: Job, results: dict[str, Any]) -> str:
    options = job.options
    trained = "the weights"
    if isinstance(options, LoraOptions):
        trained = "the same adapter" if options.adapter else f"a new adapter of rank {options.lora_r}"
    blocks = "" if options.blocks == "all" else f" (blocks: {options.blocks})"
    shard = f" (shard {options.shard})" if options.shard else ""
    return (
        f"{'Stage' if job.stage.names else 'Run'} {last_part(job.args.output_dir)} trained {trained}{blocks} on "
        f"{card.data_name(job)}{shard} for {results['result_step']} steps, to a held-out loss of "
        f"{results['eval_loss']:.4f}."
    )
