"""Measure a run's model before its first step and after its last, in the same way."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import EvalPrediction, TrainerCallback, TrainerState

from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.ranks import on_first
from hf_emonavi.recipes.schedule import Schedule, by_length
from hf_emonavi.runs.evaluation import Evaluation, margin
from hf_emonavi.runs.storage import read_record, write_record
from hf_emonavi.tasks.task import Findings

FILE = ".before.json"  # It outlives an interruption, and is never uploaded.


class Baseline(TrainerCallback):
    """`start` is the checkpoint that the run continues from."""

    def __init__(self, trainer: Any, job: Job, start: Path | None, schedule: Schedule) -> None:
        self._trainer, self._job, self._path = trainer, job, Path(job.args.output_dir, FILE)
        self._fresh, self._stored = start is None, False
        looks_first = job.args.eval_on_start or (schedule.guidance and schedule.guidance.alone)
        # The run itself evaluates all held-out examples before its first step.
        self._waits = self._fresh and looks_first and len(schedule.watched) == len(job.corpus.held_out)
        stored = read_record(start.parent / FILE) if start else None
        self.before = Evaluation.read(stored) if stored else None
        means = trainer.compute_metrics

        def with_margin(rows: EvalPrediction) -> dict[str, float]:
            found = margin(rows.predictions[:, 0], rows.label_ids)
            return dict(means(rows)) | ({} if found is None else {"loss_margin": found})

        trainer.compute_metrics = with_margin

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, metrics: dict[str, float], **_: Any) -> None:
        if self._waits:
            self._waits = False
            self.before = self.measure(metrics)
            self._store()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        """The engine has placed the model by now, and the folder is this run's."""
        if self._fresh and self.before is None and not self._waits:
            self.before = self.measure()
        self._store()

    def _store(self) -> None:
        if self.before and not self._stored and self._trainer.is_world_process_zero():
            write_record(self._path, dataclasses.asdict(self.before))
            self._stored = True

    def measure(self, metrics: dict[str, float] | None = None) -> Evaluation:
        """Of the weights as they are. `metrics` are Trainer's for all held-out examples, if it has them already."""
        trainer, held_out = self._trainer, self._job.corpus.held_out
        with torch.random.fork_rng(devices=[]):  # Starting a DataLoader draws a random number.
            metrics = metrics or trainer.predict(by_length(held_out), metric_key_prefix="eval").metrics
            # A sharded model answers only if all processes ask it the same.
            sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            findings = Findings() if sharded else on_first(self._findings)
        if "eval_accuracy" in metrics:
            findings.scores["accuracy"] = metrics["eval_accuracy"]
        return Evaluation(metrics["eval_loss"], metrics.get("eval_loss_margin"), len(held_out), findings)

    def _findings(self) -> Findings:
        job, model = self._job, self._trainer.model.eval()
        with self._trainer.accelerator.autocast():
            pad, answers = job.base.pad_token_id(), job.options.eval_answers
            return job.task.findings(model, job.base.tokenizer, job.corpus.held_out, pad, answers)
