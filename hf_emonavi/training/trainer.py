"""The Trainer of the recipes, for any task, optimizer and engine."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from datasets import Dataset
from torch import Tensor
from torch.utils.data import BatchSampler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_emonavi.data.batches import EvenBatches, LikeLengths
from hf_emonavi.data.examples import column
from hf_emonavi.data.tokens import Example
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.checkpoints import Checkpoint, writing
from hf_emonavi.runs.records import Record
from hf_emonavi.trainer import WithEmoNavi, card_section
from hf_emonavi.trainer.settings import Settings
from hf_emonavi.trainer.subclass import same_random_numbers
from hf_emonavi.training import earlier, microbatches
from hf_emonavi.training.job import Job
from hf_emonavi.training.packing import send
from hf_emonavi.training.scoring import Scorer
from hf_emonavi.training.signals import OUT_OF_TIME, Interrupted, StopRequest
from hf_emonavi.training.validator import Validation, Validator, Weights

logger = logging.getLogger(__name__)


class RecipeTrainer(WithEmoNavi):
    """A step's loss is the mean over all its units, however its rows are shared among processes and micro-batches.

    Trainer's loader only deals out the rows' numbers, so that planning their micro-batches never waits for the device.
    """

    validator: Validator
    control: TrainerControl

    def __init__(self, job: Job, model: Any, record: Record, start: Checkpoint | None, request: StopRequest) -> None:
        # Trainer would delete older checkpoints before this one is sealed, and count broken ones among those it keeps.
        self._keep, job.args.save_total_limit = job.args.save_total_limit, None
        lengths = column(job.corpus.train, "length")
        numbers = Dataset.from_dict({"number": range(len(lengths)), "length": lengths})
        super().__init__(model, job.args, _numbers_of, numbers, processing_class=job.base.tokenizer)
        self._signature_columns = numbers.column_names
        self.job, self._record, self._start, self._saved_step = job, record, start, start.step if start else 0
        seed, steps = job.args.seed if job.args.data_seed is None else job.args.data_seed, job.batch.get("sorted_steps")
        self._order = LikeLengths(lengths, job.batch["rows_per_step"], steps, seed) if steps else None
        self._step_end = _StepEnd(self, request)
        self.add_callback(self._step_end)
        # An engine that casts the weights would spoil the floats that hold 4-bit codes.
        self._autocasts = job.engine.sharded and job.four_bits
        if self._autocasts:
            job.engine.leave_casting_to_autocast(self.accelerator)

    # From the start to the chosen weights.

    def run(self, state: Validation, work: Path, begin: Callable[[], None]) -> tuple[Weights, dict[str, float]]:
        """The weights that are the result, and Trainer's metrics. Raises `Interrupted` once a signal's stop is saved.

        The first process calls `begin` when the engine has accepted its settings, before anything is written.
        """
        self._beginning: Callable[[], None] | None = functools.partial(self._begin, state, work, begin)
        metrics = self.train(resume_from_checkpoint=self._start and str(self._start.path)).metrics
        self._begin_once()  # A run that was at its end has had no epoch.
        weights, entry = self.validator.conclude(self.state.global_step)
        if entry:
            self.log(entry)
        return weights, dict(metrics)

    @property
    def begun(self) -> bool:
        return self._beginning is None

    def _begin_once(self) -> None:
        beginning, self._beginning = self._beginning, None
        if beginning:
            beginning()
            self.model.train()

    def _begin(self, state: Validation, work: Path, begin: Callable[[], None]) -> None:
        """The engine has placed the weights by now, so we can find what the model allows and what fits."""
        job = self.job
        on_first(begin)
        self.state.compute_steps(self.args, self.state.max_steps)  # Or else it would keep the checkpoint's intervals.
        self._batches = microbatches.fitted(job, self.model, self.accelerator)
        scorer = Scorer(job.task, job.base.tokenizer, self._batches, self._autocast, job.judge, job.engine.sharded)
        self.validator = Validator(job, state, scorer, work, self._save_weights)
        if self._start:
            earlier.carry_best(self, self._start)
        else:
            logger.info("Scoring the model as it starts.")
            with same_random_numbers(self.args.device):
                self.log(self.validator.start())
        self._examples = self.validator.corpus.train.remove_columns("asked")
        self.control.should_training_stop |= (
            bool(self.validator.stop_reason) or self.state.global_step >= self.state.max_steps
        )

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> Any:
        self._begin_once()
        if self._order:
            self._order.epoch = epoch
        return super()._run_epoch(epoch=epoch, **kwargs)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        began = time.monotonic()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with same_random_numbers(self.args.device):
            entry = self.validator.evaluate(self.state.global_step)
        self.log(entry | {"eval_runtime": round(time.monotonic() - began, 4)})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, entry)
        if self.validator.stop_reason:
            self.control.should_training_stop = self.control.should_log = True
            self.control.should_save |= self.args.save_strategy != "no"
        return entry

    def stop_reason(self) -> str:
        step, stopped = self.state.global_step, self._emonavi and self._emonavi.stopped and self._emonavi.optimizer
        if reason := self.validator.stop_reason or (stopped and stopped.stop_reason):
            return f"Stopped automatically at step {step}: {reason}."
        if self.out_of_time:
            return f"Stopped at step {step}, the time limit."
        if self.job.schedule.open_ended:
            return f"Stopped at step {step}, the ceiling of {self.args.num_train_epochs:g} epochs."
        return f"Stopped at step {step}, the length that was asked for."

    @property
    def out_of_time(self) -> bool:
        return self._step_end.signal == OUT_OF_TIME and not self.validator.stop_reason

    # A step.

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._order or super()._get_train_sampler(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        shard = loader.batch_sampler
        if (
            isinstance(shard, BatchSamplerShard)
            and type(shard.batch_sampler) is BatchSampler
            and not shard.split_batches
        ):
            lengths = column(self.job.corpus.train, "length")
            shard.batch_sampler = EvenBatches(shard.batch_sampler, lengths, shard.num_processes)
        return loader

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor | None:
        """Trainer asks this once, at the start of each step."""
        self._learnt: list[Example] = []  # The rows of this step whose loss the optimizer has been given.
        for batch in batch_samples:
            batch["examples"] = self._examples.__getitems__(batch["numbers"])
        own = send(sum(self.job.task.count(one) for batch in batch_samples for one in batch["examples"]), device)
        return self.accelerator.reduce(own, "sum") if self.args.world_size > 1 else own

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not (model.training and self.model.training):
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        waiting, again, losses = inputs["examples"], list[Example](), list[Tensor]()
        while True:
            try:
                for rows in self._batches.plan(again):
                    self._learn(model, [again[at] for at in rows], num_items_in_batch, last=False, losses=None)
                plan = self._batches.plan(waiting)
                for rows in plan:
                    self._learn(model, [waiting[at] for at in rows], num_items_in_batch, rows is plan[-1], losses)
                return torch.stack(losses).sum()
            except torch.OutOfMemoryError:
                pass  # Its traceback holds the activations until this clause ends.
            self._batches.shrink(inputs["examples"])
            # A backward pass that broke off has left part of its gradient, so the step's gradient is taken anew.
            model.zero_grad()
            again, learnt = list(self._learnt), set(map(id, self._learnt))
            waiting = [example for example in waiting if id(example) not in learnt]

    def _learn(self, model: Any, rows: list[Example], units: Tensor, last: bool, losses: list[Tensor] | None) -> None:
        """Add one micro-batch's gradient, and its loss to `losses` unless it has been counted before."""
        engine, forward = self.job.engine, self._batches.forward
        accumulating = contextlib.nullcontext() if last else engine.accumulating(self.accelerator, model)
        with accumulating, forward.through(model, self.args.label_smoothing_factor):
            with self._autocast():
                total = self.job.task.score(forward, rows)[0].sum()
            loss = total * self.args.world_size / units  # The engines average over processes.
            if losses is not None:
                losses.append(loss.detach())
                self._learnt += rows
                if self._emonavi:
                    self._emonavi.add_loss(loss)
            try:
                engine.backward(self.accelerator, loss)
            except torch.OutOfMemoryError:
                if last and self.args.world_size > 1 and self.accelerator.sync_gradients:
                    raise self._batches.no_room("while the processes were exchanging gradients") from None
                raise

    def _losses_to_emonavi(self, _: Any) -> contextlib.AbstractContextManager[None]:
        """`_learn` hands them over itself."""
        return contextlib.nullcontext()

    def _emonavi_settings(self) -> Settings:
        return dataclasses.replace(super()._emonavi_settings(), auto_stop=self.job.schedule.stopped_by == "optimizer")

    def _autocast(self) -> contextlib.AbstractContextManager[None]:
        """Accelerate has wrapped the model's `forward` in autocast, unless the engine is to cast the weights."""
        return self.accelerator.autocast() if self._autocasts else contextlib.nullcontext()

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer would walk through all the model's modules for each batch, to count their weights again."""
        return int(self._operations_per_token * inputs["input_ids"].numel())

    @functools.cached_property
    def _operations_per_token(self) -> int:
        return int(super().floating_point_ops({"input_ids": torch.zeros(1)}))

    # Saving.

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if new and self._start:
            earlier.regroup(self, self._start)
        return optimizer

    def save_model(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and self.model.can_generate():  # PEFT saves none.
            self.model.generation_config.save_pretrained(output_dir)

    def _save_weights(self, path: Path) -> None:
        with writing(path), self.job.engine.saving_whole(self.accelerator):
            self.save_model(str(path))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint is whole or ignored."""
        step, folder = self.state.global_step, Path(self.args.output_dir)
        if step == self._saved_step:  # Writing it again would leave no whole copy meanwhile.
            return
        path = checkpoints.checkpoint_path(folder, step)
        marker = {"step": step, "optimizer": card_section(self), "processes": self.args.world_size}
        marker |= {"by_age": True} if self._start and self._start.marker.get("by_age") else {}
        with writing(path):
            on_first(lambda: checkpoints.begin(path))
            super()._save_checkpoint(*args, **kwargs)
            on_first(lambda: self.validator.add_to(path))
            on_first(lambda: checkpoints.seal(path, self._record.stored() | marker))
        self._saved_step = step
        on_first(lambda: checkpoints.prune(folder, self._keep))
        if self._step_end.signal > OUT_OF_TIME:
            raise Interrupted(self._step_end.signal, path)


class _StepEnd(TrainerCallback):
    """Asks for an evaluation when one is due, and for a checkpoint on a signal or at the time limit."""

    def __init__(self, trainer: RecipeTrainer, request: StopRequest) -> None:
        self._trainer, self._request, self.signal = trainer, request, 0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate = self._trainer.validator.is_due(state.global_step)
        limit = None if control.should_training_stop else self._trainer.job.options.seconds()
        self.signal = self._request.agreed(args.device, limit)
        control.should_save |= bool(self.signal)
        control.should_training_stop |= self.signal == OUT_OF_TIME


def _numbers_of(rows: Sequence[dict[str, int]]) -> dict[str, Any]:
    tokens = torch.ones(sum(row["length"] for row in rows), dtype=torch.bool)  # Trainer counts the tokens in these.
    return {"numbers": [row["number"] for row in rows], "input_ids": tokens, "attention_mask": tokens}
