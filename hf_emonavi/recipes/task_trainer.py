"""The Trainer for a task that brings its own loss. Each batch is one padded pass."""

from typing import Any

import torch
from torch import Tensor

from hf_emonavi.data.batches import gather_rows
from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.loss_trainer import LossTrainer
from hf_emonavi.recipes.trainer import EmoNaviRecipeTrainer, RecipeTrainer
from hf_emonavi.trainer import is_emonavi


class _TaskLoss(LossTrainer):
    def __init__(self, *, model: Any, job: Job, **rest: Any) -> None:
        super().__init__(model=model, job=job, **rest)
        self._task, self._pad = job.task, job.base.pad_token_id()
        self._signature_columns, self.data_collator = job.corpus.train.column_names, gather_rows

    def _counts(self, batch: dict[str, Any]) -> Tensor:
        return torch.tensor(list(map(self._task.count, batch["rows"].examples)), device=self.args.device)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor | None:
        if not batch_samples:
            return None
        count: Tensor = self.accelerator.reduce(torch.cat(list(map(self._counts, batch_samples))).sum(), "sum")
        return count

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        with self.compute_loss_context_manager():
            losses = self._task.score(model, inputs["rows"].examples, self._pad)[0]
        loss: Tensor = losses.sum() * self.args.world_size / num_items_in_batch  # The engines average over processes.
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()

    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, ...]:
        with torch.no_grad(), self.compute_loss_context_manager():
            return None, self._task.score(model, inputs["rows"].examples, self._pad)[0][:, None], self._counts(inputs)


class TaskTrainer(RecipeTrainer, _TaskLoss):
    """For any optimizer."""


class EmoNaviTaskTrainer(EmoNaviRecipeTrainer, _TaskLoss):
    """For EmoNAVI."""


def trainer_class(job: Job) -> type[RecipeTrainer]:
    if job.task.plain_loss:
        return EmoNaviRecipeTrainer if is_emonavi(job.args.optim) else RecipeTrainer
    return EmoNaviTaskTrainer if is_emonavi(job.args.optim) else TaskTrainer
