"""Measure a run's model as it began and as it ends, in the same way."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from hf_emonavi.engines.ranks import on_first
from hf_emonavi.runs.evaluation import Evaluation, margin
from hf_emonavi.runs.storage import read_record, write_record
from hf_emonavi.tasks.task import Findings
from hf_emonavi.training.job import Job
from hf_emonavi.training.trainer import RecipeTrainer

FILE = ".before.json"  # It outlives an interruption, and is never uploaded.


class Baseline(TrainerCallback):
    """`start` is the checkpoint that the run continues from."""

    def __init__(self, trainer: RecipeTrainer, job: Job, start: Path | None) -> None:
        self._trainer, self._job, self._path = trainer, job, Path(job.args.output_dir, FILE)
        self._fresh, self._begun = start is None, False
        stored = read_record(start.parent / FILE) if start else None
        self._before = Evaluation.read(stored) if stored else None
        # A new adapter can be switched off at the end, so its first step need not wait. A time limit must count it.
        new_adapter = job.recipe == "lora" and not (job.options.adapter or job.stage.under)
        self._can_wait = new_adapter and not (trainer.sharded or job.options.time_limit)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        """The engine has placed the model by now, and the folder is this run's."""
        if not self._begun:
            self._begun = True
            self._keep(self.measure(0) if self._fresh and not self._can_wait else self._before)

    def before(self) -> Evaluation | None:
        """Ask after training. A run that an earlier release began may have none."""
        if self._before is None and self._can_wait:
            with self._trainer.model.disable_adapter():
                self._keep(self.measure(0))
        return self._before

    def _keep(self, before: Evaluation | None) -> None:
        self._before = before
        if not self._trainer.is_world_process_zero():
            return
        if before:
            write_record(self._path, dataclasses.asdict(before))
        else:
            self._path.unlink(missing_ok=True)  # That of a run which this one overwrites.

    def measure(self, step: int) -> Evaluation:
        """Of the weights as they are, which are those of this step."""
        scores = self._trainer.score_held_out(step)
        with torch.random.fork_rng(devices=[]):
            # A sharded model answers only if all processes ask it the same.
            findings = Findings() if self._trainer.sharded else on_first(self._findings)
        means = scores.means()
        loss = means.pop("loss")
        findings.scores |= means
        return Evaluation(loss, margin(scores.losses, scores.counts), len(scores.counts), findings)

    def _findings(self) -> Findings:
        job, model = self._job, self._trainer.model.eval()
        with self._trainer.accelerator.autocast():
            pad, answers = job.base.pad_token_id(), job.options.eval_answers
            return job.task.findings(model, job.base.tokenizer, job.corpus.held_out, pad, answers)
