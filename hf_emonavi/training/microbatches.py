"""Share rows among micro-batches that fit the memory, and make those smaller when it runs out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from hf_emonavi.data.batches import deal
from hf_emonavi.data.examples import column
from hf_emonavi.data.tokens import Example
from hf_emonavi.engines import memory
from hf_emonavi.errors import UserError
from hf_emonavi.training.forward import Forward
from hf_emonavi.training.job import Job

logger = logging.getLogger(__name__)

CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # Transformers has renamed it.


@dataclass
class MicroBatches:
    forward: Forward
    tokens: int = 2048  # The most in one, unless a single row is longer.
    longest: int = 1  # Of all rows.
    lockstep: bool = False  # The engine communicates in each, so all processes must make the same number.
    checkpointing: bool = False
    may_checkpoint: bool = False  # The user has left that choice to us.

    def plan(self, examples: Sequence[Example]) -> list[list[int]]:
        """The rows of each micro-batch."""
        if not examples:
            return []
        if not self.lockstep:
            return self.forward.plan(examples, self.tokens)
        count = math.ceil(len(examples) / max(1, self.tokens // self.longest))
        return deal([example["length"] for example in examples], count, math.ceil(len(examples) / count))

    def start_checkpointing(self) -> None:
        model = self.forward.model
        name = next(f"{name}_enable" for name in CHECKPOINTING if hasattr(model, f"{name}_enable"))
        getattr(model, name)({"use_reentrant": False})
        self.checkpointing, self.may_checkpoint = True, False

    def shrink(self, examples: Sequence[Example]) -> None:
        """After running out of memory on these: halve the micro-batches down to one row, then recompute activations."""
        if self.lockstep:
            raise self.no_room("in a micro-batch that all processes take together")
        tokens = min(self.tokens, len(examples) * max(example["length"] for example in examples)) // 2
        if self.may_checkpoint and tokens < self.longest:
            self.start_checkpointing()
        elif not tokens:
            raise self.no_room("even with one row at a time")
        self.tokens = max(1, tokens)
        clear_device_cache(garbage_collection=True)
        logger.warning("Out of memory. Going on with %s.", self.describe())

    def describe(self) -> str:
        return f"up to {self.tokens:,} tokens in a micro-batch{', with gradient checkpointing' * self.checkpointing}"

    def no_room(self, when: str) -> UserError:
        less = f"--tokens_per_pass {self.tokens // 2}, " if self.tokens > self.longest else ""
        less += "" if self.checkpointing else "--gradient_checkpointing, "
        return UserError(
            f"Out of memory {when}. The longest row has {self.longest:,} tokens. Try {less}a lower --max_length, "
            "--load_in_4bit for LoRA, or more GPUs."
        )


def fitted(job: Job, model: Any, accelerator: Any) -> MicroBatches:
    """For a model that its engine has placed: find what it allows, and what fits the memory that is left."""
    args, engine = job.args, job.engine
    half = args.mixed_precision != "no" or model.dtype != torch.float32
    forward = Forward(model, job.base.pad_token_id(), args.device, compiled=args.torch_compile)
    with accelerator.autocast():
        forward.try_out(may_use_flash=half and job.options.attn_implementation is None, sharded=engine.sharded)
    lora, trained = hasattr(model, "peft_config"), (weight for weight in model.parameters() if weight.requires_grad)
    to_come = sum(weight.numel() * memory.training_bytes(job.optimizer, lora, weight.itemsize) for weight in trained)
    free = memory.free_bytes(args.device) - (0 if engine.holds_optimizer else to_come / engine.shards)
    if args.world_size > 1:
        free = float(accelerator.gather(torch.tensor([free], device=args.device)).min())
    asked = next((bool(job.given[name]) for name in CHECKPOINTING if name in job.given), None)
    if asked is None:
        asked = True if engine.recomputes(accelerator) else None if model.supports_gradient_checkpointing else False
    longest = int(max(column(part, "length").max() for part in (job.corpus.train, job.corpus.held_out)))
    few_logits = not job.task.generates or (forward.transform is not None and not job.task.needs_reference)
    plan = memory.choose(model.config, free, args.device, 2 if half else 4, longest, few_logits, asked)
    tokens = job.options.tokens_per_pass or plan.tokens
    batches = MicroBatches(forward, tokens, longest, engine.lockstep, bool(asked), may_checkpoint=asked is None)
    if plan.checkpointing and asked is None:
        batches.start_checkpointing()
    logger.info("Rows are %s, %s.", "packed" if forward.attention else "grouped by length", batches.describe())
    return batches
