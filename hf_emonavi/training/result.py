"""Turn the chosen weights into a result: load them again as a user would, score them, and write the card and report."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from hf_emonavi.data.examples import take
from hf_emonavi.engines.hardware import weights_dtype
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.models import adapters, system_prompt, units, vision
from hf_emonavi.models.base import BaseModel
from hf_emonavi.runs import check, checkpoints, report
from hf_emonavi.runs.evaluation import Evaluation, Verdict, judge
from hf_emonavi.runs.records import CARD, EVALUATION, LABELS, REPORT, RESULTS, STATE, Record
from hf_emonavi.runs.trained import Trained
from hf_emonavi.tasks.regression import Regression
from hf_emonavi.training import card
from hf_emonavi.training.answers import spread
from hf_emonavi.training.job import Job
from hf_emonavi.training.scoring import Scorer
from hf_emonavi.training.validator import Validation, Weights, evaluate_result

logger = logging.getLogger(__name__)

TRIAL_STEPS = 10  # A run that is told to take fewer only tries the set-up, and need not learn.


@dataclass(frozen=True)
class Outcome:
    """What training has left. A checkpoint has all of it too."""

    weights: Weights
    folder: Path  # Theirs.
    validation: Validation
    state: TrainerState
    stop_reason: str
    optimizer_section: str  # Of the card; empty for any optimizer but ours.
    processes: int
    cut_short: bool  # By the clock or by `emonavi finish`, so the same command goes on.
    timing: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    numbers: dict[str, Any]  # all_results.json
    before: Evaluation | None  # A sharded run that an earlier release began may have none.
    after: Evaluation
    verdict: Verdict
    record: Record  # With this run in its history.
    mismatch: str | None  # How the saved files differ from the model that was trained.


def write_result(job: Job, outcome: Outcome, record: Record, path: Path) -> Result:
    with checkpoints.writing(path):
        on_first(lambda: _write_model(job, record, outcome.folder, path))
    held_out, before = outcome.validation.corpus(job).held_out, outcome.validation.before
    after, mismatch = outcome.weights.final, None
    if after is None:
        logger.info("Loading the saved result, to check and score it.")
        saved = _saved(job, record, path)
        precision = "no" if saved.needs_fp32 else job.args.mixed_precision  # Else "after" is computed as "before" was.
        dtype = weights_dtype(job.options.dtype, saved.adapter is not None, precision)
        model = saved.load(job.args.device, getattr(torch, dtype))
        mismatch = _expected(job, outcome).mismatch(path, model, saved.task, precision, job.options.trust_remote_code)
        after = evaluate_result(job, Scorer.of(model, saved.task, job.base.tokenizer, job.judge, precision), held_out)
    verdict = judge(after, before, job.task.trivial(held_out), job.task.measure)
    trial = not job.schedule.open_ended and job.schedule.max_steps < TRIAL_STEPS
    numbers = {
        **{f"eval_{name}": value for name, value in after.numbers().items()},
        **{f"base_{name}": value for name, value in (before.numbers() if before else {}).items()},
        "verdict": verdict.sentence,
        "learnt": trial
        or (verdict.improved and (verdict.useful is not False or not job.schedule.open_ended or outcome.cut_short)),
        "steps": outcome.state.global_step,
        "epoch": outcome.state.epoch,
        "result_step": outcome.weights.step,
        "stop_reason": outcome.stop_reason,
        "train_examples": len(job.corpus.train),
        "eval_examples": len(held_out),
        **outcome.timing,
        **({"earlier_stages": after.earlier_stages} if after.earlier_stages else {}),
    }
    record = dataclasses.replace(record, history=[*record.history, card.history_line(job, numbers)])
    result = Result(numbers, before, after, verdict, record, mismatch)
    with checkpoints.writing(path):
        on_first(lambda: _write_pages(job, outcome, result, path))
    return result


def _write_model(job: Job, record: Record, weights: Path, path: Path) -> None:
    checkpoints.move_model(weights, path)
    if job.stage.under:  # A stage's folder holds the sum of all adapters so far.
        new = adapters.read(path, job.skeleton)
        layers = adapters.add([adapters.read(job.stage.under, job.skeleton), new], [1, 1])
        adapters.write(adapters.Adapter(new.config, layers, new.whole), path)
    if vision.sees_images(job.base.config):
        vision.copy_processor(job.base.name, job.base.revision, path)
    if job.task.labels:
        _write_json(path / LABELS, job.task.labels)
    if isinstance(job.task, Regression):
        units.write_into_head(path, job.skeleton(), job.task.units)
    system_prompt.save_default(path, record.system, job.options.trust_remote_code)


def _saved(job: Job, record: Record, path: Path) -> Trained:
    lora = adapters.is_adapter(path)
    base = job.base if lora else BaseModel(str(path), trust_remote_code=job.options.trust_remote_code)
    base.tokenizer = job.base.tokenizer
    return Trained(base, path if lora else None, record, job.task, job.four_bits)


def _expected(job: Job, outcome: Outcome) -> check.Expected:
    """What the validator found on a few rows, unless it never scored these weights row by row."""
    rows, known = job.schedule.validation_rows, outcome.weights.scores
    places, losses = spread(range(len(rows)), check.CHECKED_ROWS), None
    if known and len(known.loss.sums) == len(rows):
        losses = [known.loss.sums[at] / known.loss.counts[at] for at in places]
    examples = take(outcome.validation.corpus(job).held_out, [rows[at] for at in places])
    in_fp32 = job.args.mixed_precision == "no" and job.options.dtype in ("auto", "float32") and not job.args.tf32
    return check.Expected(job.base.tokenizer, examples, losses, in_fp32)


def _write_pages(job: Job, outcome: Outcome, result: Result, path: Path) -> None:
    _write_json(path / RESULTS, result.numbers)
    _write_json(path / EVALUATION, {"before": result.before and result.before.stored(), "after": result.after.stored()})
    check.keep_examples(outcome.validation.corpus(job).held_out, path)
    outcome.state.save_to_json(str(path / STATE))
    saved = dataclasses.replace(job, task=job.task.saved_in(path))
    text = card.run_card(
        saved, result.numbers, result.before, result.after, result.record, outcome.optimizer_section, outcome.processes
    )
    (path / CARD).write_text(text, encoding="utf-8")
    folder = path.parent.absolute()
    stages = [(name, folder.parent / name) for name in job.stage.names[:-1]] + [(folder.name, path)]
    report.write([report.Run(folder.name, stages)], path / REPORT)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
