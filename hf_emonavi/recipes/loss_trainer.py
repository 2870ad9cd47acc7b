"""The part of the recipes' Trainer that takes a batch through the model, in as many passes as fit."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import Tensor
from torch.utils.data import BatchSampler
from transformers import EvalPrediction, Trainer

from hf_emonavi.data.batches import Collator, EvenBatches, Example, gather_rows
from hf_emonavi.data.tokens import IGNORED, column
from hf_emonavi.engines import memory
from hf_emonavi.errors import UserError
from hf_emonavi.models.fused_lora import streamline_adapters
from hf_emonavi.training.forward import Passes
from hf_emonavi.training.job import Job
from hf_emonavi.training.losses import RowScores
from hf_emonavi.training.packing import send

logger = logging.getLogger(__name__)

CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # Transformers has renamed it.


class LossTrainer(Trainer):
    """A step's loss is the mean over all its labels, however its rows are shared among processes and passes."""

    def __init__(self, *, model: Any, job: Job, eval_dataset: Dataset) -> None:
        args = job.args
        if args.fp16 and job.options.dtype == "auto":  # The loss scaler refuses gradients in fp16, such as a head's.
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data = weight.data.float()
        if args.ddp_find_unused_parameters is None and _uses_every_weight(model):
            args.ddp_find_unused_parameters = False
        super().__init__(
            model=model,
            args=args,
            train_dataset=job.corpus.train,
            eval_dataset=eval_dataset,
            processing_class=job.base.tokenizer,
            data_collator=gather_rows,
            compute_metrics=self._keep_scores,
        )
        self._signature_columns = ["input_ids", "labels"]
        self._job, self._classify = job, bool(job.corpus.labels)
        collator = Collator(job.base.pad_token_id(), self._classify)
        self._passes = Passes(model, collator, args.device, plain=args.torch_compile)
        self._longest = int(max(column(part, "length").max() for part in (job.corpus.train, job.corpus.held_out)))
        self.sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        # These communicate in every pass, so all processes must make the same number.
        self._in_lockstep = self.sharded or bool(getattr(args, "ddp_static_graph", None) and args.world_size > 1)
        self._autocasts = self.is_fsdp_enabled and getattr(job.options, "load_in_4bit", False)
        if self._autocasts:  # FSDP2 would cast the floats that hold the 4-bit codes.
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = None
        self._fit: memory.Plan | None = None
        self.looks: dict[int, RowScores] = {}  # What `evaluate` has found at each step, since this process began.
        self._counted: list[Example] = []  # The rows of this step whose loss the optimizer has been given.
        streamline_adapters(model, args.mixed_precision != "no", fuse=not (self.sharded or args.torch_compile))

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> Any:
        """Accelerate has wrapped the model's `forward` in autocast, unless the engine is to cast the weights."""
        return self.accelerator.autocast() if self._autocasts else contextlib.nullcontext()

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        shard = loader.batch_sampler
        if (
            isinstance(shard, BatchSamplerShard)
            and type(shard.batch_sampler) is BatchSampler
            and not shard.split_batches
        ):
            lengths = column(self._job.corpus.train, "length")
            shard.batch_sampler = EvenBatches(shard.batch_sampler, lengths, shard.num_processes)
        return loader

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer would walk through all the model's modules for each batch, to count their weights again."""
        return int(self._operations_per_token * inputs["input_ids"].numel())

    @functools.cached_property
    def _operations_per_token(self) -> int:
        return int(super().floating_point_ops({"input_ids": torch.zeros(1)}))

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor | None:
        """Trainer asks this once, at the start of each step."""
        self._counted = []
        if not batch_samples:
            return None
        count = torch.stack([(batch["labels"] != IGNORED).sum() for batch in batch_samples]).sum().to(device)
        return self.accelerator.reduce(count, "sum") if self.args.world_size > 1 else count

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        first = self._fit is None  # A new PEFT wrapper is in training mode, while the model that it wraps is not.
        self._settle(model)
        if first or not model.training:
            model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        waiting: list[Example] = list(inputs["rows"].examples)
        parts: list[Tensor] = []
        again: list[Example] = []
        while True:
            try:
                for rows in self._plan(again):
                    self._learn(model, rows, num_items_in_batch, last=False, parts=None)
                groups = self._plan(waiting)
                for rows in groups:
                    self._learn(model, rows, num_items_in_batch, last=rows is groups[-1], parts=parts)
                return torch.stack(parts).sum()
            except torch.OutOfMemoryError:
                pass  # Its traceback holds the activations until this clause ends.
            self._use_less()
            # A backward pass that broke off has left part of its gradient, so the step's gradient is taken anew.
            model.zero_grad()
            again, counted = list(self._counted), set(map(id, self._counted))
            waiting = [example for example in waiting if id(example) not in counted]

    def _learn(self, model: Any, rows: list[Example], labels: Tensor, last: bool, parts: list[Tensor] | None) -> None:
        """Add one pass's gradient, and its loss to `parts` unless it has been counted before."""
        with self._syncing(model, last), self._summed_loss(model, rows) as total:
            loss = total * self.args.world_size / labels  # The engines average over processes.
            if parts is None:
                Accelerator.backward(self.accelerator, loss)  # Not the instance's, which reports the loss.
                return
            parts.append(loss.detach())
            self._counted += rows
            try:
                self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
            except torch.OutOfMemoryError:
                if last and self.args.world_size > 1 and self.accelerator.sync_gradients:
                    raise self._no_room("while the processes were exchanging gradients") from None
                raise

    @contextlib.contextmanager
    def _summed_loss(self, model: Any, rows: list[Example]) -> Iterator[Tensor]:
        """The forward pass. The backward pass runs inside this context."""
        made, smoothing = self._passes.build(rows), self.args.label_smoothing_factor
        with self._passes.running(made, smoothing):
            with self.compute_loss_context_manager():
                outputs = model(**made.inputs)
            total = self._passes.scorer.losses(outputs.logits, made.targets, smoothing)[0]
            if getattr(outputs, "aux_loss", None) is not None:
                total = total + len(made.targets.ids) * _balancing_weight(self.model) * outputs.aux_loss
            del outputs
            yield total

    def _syncing(self, model: Any, last: bool) -> contextlib.ExitStack:
        """Only a batch's last pass may exchange gradients under DDP, or take DeepSpeed's step."""
        stack, state = contextlib.ExitStack(), self.accelerator.gradient_state
        if not last and self.is_deepspeed_enabled:
            stack.callback(state._set_sync_gradients, state.sync_gradients)
            state._set_sync_gradients(False)
        elif not last and not self._in_lockstep:
            stack.enter_context(self.accelerator.no_sync(model))
        return stack

    def _keep_scores(self, rows: EvalPrediction) -> dict[str, float]:
        self._scores = RowScores(rows.predictions, rows.label_ids)
        return self._scores.means()

    def evaluate(self, *, ignore_keys: list[str] | None = None) -> dict[str, float]:
        """The watched rows only: with persistent workers, Trainer would score those whatever it was given."""
        # Starting a DataLoader draws a random number, which would change the dropout of every later step.
        with torch.random.fork_rng(devices=[]):
            metrics = dict(super().evaluate(ignore_keys=ignore_keys))
        self.looks[self.state.global_step] = self._scores
        return metrics

    def score(self, examples: Dataset) -> RowScores:
        """Any rows, on every process, and with no line in the log."""
        with torch.random.fork_rng(devices=[]):
            self.predict(examples)
        return self._scores

    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, ...]:
        """For each row its summed loss, with a hit or a miss for a classifier, and its number of labels.

        Trainer's mean of batch means would depend on the batch size.
        """
        self._settle(model)
        examples = inputs["rows"].examples
        while True:
            try:
                scores: dict[int, Tensor] = {}
                for rows in self._plan(examples):
                    scores |= dict(zip(map(id, rows), self._score(model, rows), strict=True))
                counts = send(list(map(self._job.task.count, examples)), self.args.device)
                return None, torch.stack([scores[id(example)] for example in examples]), counts
            except torch.OutOfMemoryError:
                pass
            self._use_less()

    def _score(self, model: Any, rows: list[Example]) -> Tensor:
        with self.compute_loss_context_manager():
            return self._passes.score(model, rows)

    def _plan(self, examples: Sequence[Example]) -> list[list[Example]]:
        assert self._fit is not None
        if not examples:
            return []
        count = math.ceil(len(examples) / max(1, self._fit.tokens // self._longest)) if self._in_lockstep else None
        return [[examples[row] for row in rows] for rows in self._passes.plan(examples, self._fit.tokens, count)]

    def _settle(self, model: Any) -> None:
        """Before the first pass, when the engine has placed the weights: find what the model allows, and what fits."""
        if self._fit is not None:
            return
        args, options = self.args, self._job.options
        half = args.mixed_precision != "no" or self.model.dtype != torch.float32
        with self.accelerator.autocast():
            flash = half and options.attn_implementation is None
            self._passes.try_out(model if self.sharded else self.model, flash, self.sharded)
        trained = sum(
            weight.numel() * weight.element_size() for weight in self.model.parameters() if weight.requires_grad
        )
        # DeepSpeed has allocated its state by now. Others do so at their first step.
        state = 0 if self.is_deepspeed_enabled else memory.COPIES * trained / (args.world_size if self.sharded else 1)
        free = memory.free_bytes(args.device) - state
        if args.world_size > 1:
            free = float(self.accelerator.gather(torch.tensor([free], device=args.device)).min())
        chunked = self._classify or self._passes.finish is not None
        fit = memory.choose(
            self.model.config, free, args.device, 2 if half else 4, self._longest, chunked, self._checkpointing_choice()
        )
        self._use(memory.Plan(options.tokens_per_pass or fit.tokens, fit.checkpointing))
        way = "packed" if self._passes.attention else "grouped by length"
        extra = ", with gradient checkpointing" if fit.checkpointing else ""
        logger.info("Rows are %s, up to %s tokens a pass%s.", way, f"{options.tokens_per_pass or fit.tokens:,}", extra)

    def _checkpointing_choice(self) -> bool | None:
        """None if it is ours to make."""
        if asked := [self._job.given[name] for name in CHECKPOINTING if name in self._job.given]:
            return bool(asked[0])
        if getattr(getattr(self.accelerator.state, "fsdp_plugin", None), "activation_checkpointing", False):
            return True
        return None if self.model.supports_gradient_checkpointing else False

    def _use(self, fit: memory.Plan) -> None:
        already, self._fit = self._fit is not None and self._fit.checkpointing, fit
        if fit.checkpointing and not already and self._checkpointing_choice() is None:
            name = next(f"{name}_enable" for name in CHECKPOINTING if hasattr(self.model, f"{name}_enable"))
            getattr(self.model, name)({"use_reentrant": False})

    def _use_less(self) -> None:
        """After running out of memory: halve the passes down to one row, and then recompute activations."""
        assert self._fit is not None
        if self._in_lockstep:
            raise self._no_room("in a pass that all processes make together")
        tokens = min(self._fit.tokens, self._longest * self.args.per_device_train_batch_size) // 2
        may_checkpoint = not self._fit.checkpointing and self._checkpointing_choice() is None
        if may_checkpoint and tokens < self._longest:
            self._use(memory.Plan(max(1, tokens), True))
        elif tokens:
            self._use(memory.Plan(tokens, self._fit.checkpointing))
        else:
            raise self._no_room("even with one row at a time")
        clear_device_cache(garbage_collection=True)
        extra = " and gradient checkpointing" if self._fit.checkpointing else ""
        logger.warning("Out of memory. Going on with %s tokens a pass%s.", f"{self._fit.tokens:,}", extra)

    def _no_room(self, when: str) -> UserError:
        assert self._fit is not None
        less = f"--tokens_per_pass {self._fit.tokens // 2}, " if self._fit.tokens > self._longest else ""
        less += "" if self._fit.checkpointing else "--gradient_checkpointing, "
        return UserError(
            f"Out of memory {when}. The longest row has {self._longest:,} tokens. Try {less}a lower --max_length, "
            "--load_in_4bit for LoRA, or more GPUs."
        )


def _uses_every_weight(model: Any) -> bool:
    """Whether DDP may skip its search for unused weights. A vision tower or an idle expert gets no gradient."""
    config = model.config
    return (
        not config.sub_configs
        and config.is_encoder_decoder is False
        and not any(
            "expert" in name or "pooler" in name for name, weight in model.named_parameters() if weight.requires_grad
        )
    )


def _balancing_weight(model: Any) -> float:
    """What a mixture of experts multiplies its extra loss by."""
    owners, names = (model, model.config.get_text_config()), ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0.0)
