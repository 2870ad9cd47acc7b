"""A recipe's looks at held-out rows, and their part of a checkpoint."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_emonavi.engines import resharding
from hf_emonavi.recipes.loss_trainer import LossTrainer
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.trainer import find_optimizer
from hf_emonavi.trainer.guide import Guide
from hf_emonavi.training.schedule import Guidance

logger = logging.getLogger(__name__)

FILE = "best-average-{}.pt"  # One for each shard of the weights.


class Guiding(TrainerCallback):
    def __init__(self, trainer: LossTrainer, guidance: Guidance, start: Checkpoint | None) -> None:
        self._trainer, self._guidance, self._start = trainer, guidance, start
        self._shards = trainer.args.world_size if trainer.sharded else 1
        self._file = FILE.format(trainer.args.process_index % self._shards)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        optimizer = find_optimizer(self._trainer)
        assert optimizer is not None
        self._guide = Guide(optimizer, self._measure, self._guidance.batches)
        if self._start:
            self._load(self._start.path, self._start.marker.get("guide", {}))

    def _load(self, checkpoint: Path, marker: dict[str, int]) -> None:
        if marker.get("rows") != len(self._guidance.rows):
            logger.warning("The checkpoint holds no best model that fits this run. Choosing among later ones.")
        elif marker["shards"] == self._shards:
            self._guide.load(checkpoint / self._file)
        else:
            files = [checkpoint / FILE.format(shard) for shard in range(marker["shards"])]
            self._guide.load_shards(files, lambda shares: resharding.own_share(shares, self._trainer, checkpoint))

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 0:
            self._guide.after(0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (back := self._guide.after(state.global_step)) is not None:
            logger.info("The held-out loss has risen. Back to the weights of step %d, with a lower rate.", back)
            self._trainer.looks.pop(state.global_step, None)  # This step's weights are others now.

    def _measure(self) -> Tensor:
        trainer, asked = self._trainer, copy.copy(self._trainer.control)
        if self._guidance.alone:
            trainer.evaluate()
            scores = trainer.looks[trainer.state.global_step]
        else:
            scores = trainer.score(self._guidance.rows)
            trainer.log(scores.means("guide_"))
        # Trainer takes any evaluation for the one that this step had asked for, and for its line in the log.
        trainer.control.should_log |= asked.should_log
        trainer.control.should_evaluate |= asked.should_evaluate
        return torch.as_tensor(scores.losses, dtype=torch.float64)

    def finish(self, lowest: bool) -> int:
        return self._guide.finish(self._trainer.state.global_step, lowest)

    def marker(self) -> dict[str, int]:
        return {"rows": len(self._guidance.rows), "shards": self._shards}

    def save(self, checkpoint: Path) -> None:
        if self._trainer.args.process_index < self._shards:
            self._guide.save(checkpoint / self._file)
