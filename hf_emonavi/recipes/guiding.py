"""A recipe's looks at held-out rows, and their part of a checkpoint."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import EvalPrediction, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_emonavi.recipes.schedule import Guidance
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.trainer import find_optimizer
from hf_emonavi.trainer.guide import Guide

logger = logging.getLogger(__name__)


class Guiding(TrainerCallback):
    def __init__(self, trainer: Any, guidance: Guidance, start: Checkpoint | None) -> None:
        self._trainer, self._guidance, self._start = trainer, guidance, start
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        self._shards = trainer.args.world_size if sharded else 1
        self._file = f"best-average-{trainer.args.process_index % self._shards}.pt"

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        optimizer = find_optimizer(self._trainer)
        assert optimizer is not None
        self._guide = Guide(optimizer, self._measure, self._guidance.batches)
        if self._start and self._start.marker.get("guide") == self.marker():
            self._guide.load(self._start.path / self._file)
        elif self._start:
            logger.warning("The checkpoint holds no best model that fits this run. Choosing among later ones.")

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 0:
            self._guide.after(0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (back := self._guide.after(state.global_step)) is not None:
            logger.info("The held-out loss has risen. Going on from the weights of step %d, more slowly.", back)

    def _measure(self) -> Tensor:
        trainer, found = self._trainer, []
        compute, asked = trainer.compute_metrics, copy.copy(trainer.control)

        def keep_rows(rows: EvalPrediction) -> Any:
            found.append(torch.as_tensor(rows.predictions)[:, 0].double())
            return compute(rows)

        trainer.compute_metrics = keep_rows
        try:
            trainer.evaluate(self._guidance.rows, metric_key_prefix="eval" if self._guidance.alone else "guide")
        finally:
            trainer.compute_metrics = compute
        # Trainer takes any evaluation for the one that this step had asked for, and for its line in the log.
        trainer.control.should_log |= asked.should_log
        trainer.control.should_evaluate |= asked.should_evaluate
        return found[0]

    def finish(self, lowest: bool) -> int:
        return self._guide.finish(self._trainer.state.global_step, lowest)

    def marker(self) -> dict[str, int]:
        return {"rows": len(self._guidance.rows), "shards": self._shards}

    def save(self, checkpoint: Path) -> None:
        if self._trainer.args.process_index < self._shards:
            self._guide.save(checkpoint / self._file)
