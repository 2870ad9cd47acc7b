"""The Trainer for a task that brings its own loss. Its rows are grouped by length, in as many passes as fit."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.data.batches import Collator, Example
from hf_emonavi.errors import UserError
from hf_emonavi.recipes.loss_trainer import LossTrainer
from hf_emonavi.trainer import is_emonavi
from hf_emonavi.training.forward import Passes
from hf_emonavi.training.job import Job
from hf_emonavi.training.trainer import EmoNaviRecipeTrainer, RecipeTrainer


class _Grouped(Passes):
    """Only plans the passes: the task builds their inputs."""

    def try_out(self, *_: Any, **__: Any) -> None:
        """Nothing is packed or chunked."""

    def plan(self, examples: Sequence[Any], budget: float, count: int | None = None) -> list[list[int]]:
        """An example's length counts all its sequences, such as both replies of a pair."""
        return super().plan([{"input_ids": [0] * example["length"]} for example in examples], budget, count)


class _TaskLoss(LossTrainer):
    def __init__(self, *, model: Any, job: Job, **rest: Any) -> None:
        if job.args.label_smoothing_factor:
            raise UserError(f"--label_smoothing_factor does not apply to {job.task.title}.")
        super().__init__(model=model, job=job, **rest)
        self._task, self._pad = job.task, job.base.pad_token_id()
        self._signature_columns = job.corpus.train.column_names
        self._passes = _Grouped(model, Collator(self._pad, self._classify), job.args.device, job.args.torch_compile)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor | None:
        self._counted = []
        if not batch_samples:
            return None
        own = sum(self._task.count(example) for batch in batch_samples for example in batch["rows"].examples)
        count: Tensor = self.accelerator.reduce(torch.tensor(own, device=device), "sum")
        return count

    @contextlib.contextmanager
    def _summed_loss(self, model: Any, rows: list[Example]) -> Iterator[Tensor]:
        yield self._losses(model, rows).sum()

    @torch.no_grad()
    def _score(self, model: Any, rows: list[Example]) -> Tensor:
        return self._losses(model, rows)[:, None]

    def _losses(self, model: Any, rows: list[Example]) -> Tensor:
        with self.compute_loss_context_manager():
            return self._task.score(model, rows, self._pad)[0]


class TaskTrainer(RecipeTrainer, _TaskLoss):
    """For any optimizer."""


class EmoNaviTaskTrainer(EmoNaviRecipeTrainer, _TaskLoss):
    """For EmoNAVI."""


def trainer_class(job: Job) -> type[RecipeTrainer]:
    if job.task.plain_loss:
        return EmoNaviRecipeTrainer if is_emonavi(job.args.optim) else RecipeTrainer
    return EmoNaviTaskTrainer if is_emonavi(job.args.optim) else TaskTrainer
