"""What makes two commands the same run, and how they differ if they are not."""

import dataclasses
import json
import logging
from typing import Any

from transformers import TrainingArguments

from hf_emonavi.data.errors import UserError
from hf_emonavi.data.tokens import tokenizer_digest
from hf_emonavi.recipes.arguments import launched_with
from hf_emonavi.recipes.corpus import Source
from hf_emonavi.recipes.models import BaseModel
from hf_emonavi.recipes.schedule import rows_per_step

logger = logging.getLogger(__name__)

# The arguments that a checkpoint would silently override, or that move the place in the data.
TRAINING_KEYS = (
    "optim",
    "optim_args",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "seed",
    "data_seed",
    "train_sampling_strategy",
    "dataloader_drop_last",
)
# For these, leaving the flag out means something else than giving its default.
GIVEN_KEYS = ("learning_rate", "lr_scheduler_type")


def describe(
    recipe: str, base: BaseModel, train: Source, held_out: Source | None, args: TrainingArguments, given: dict[str, Any]
) -> dict[str, Any]:
    """All that must stay the same for a run to be continued. It holds no local path."""
    options = dataclasses.asdict(base.options)
    identity = {
        "the recipe": recipe,
        "the model": base.identity(),
        "the tokenizer or its chat template": tokenizer_digest(base.tokenizer),
        "the training data": train.identity(),
        "the held-out data": held_out.identity() if held_out else "taken from the training data",
        "--max_length": base.max_length(),
        **{f"--{key}": value for key, value in options.items() if key == "dtype" or key.startswith("lora_")},
        **{f"--{key}": getattr(args, key) for key in TRAINING_KEYS},
        **{f"--{key}": given.get(key) for key in GIVEN_KEYS},
    }
    return dict(json.loads(json.dumps(identity)))


def engine(args: TrainingArguments) -> str:
    """The layout of a checkpoint. Only that of one process and of DDP suits any number of processes."""
    if args.deepspeed_plugin is not None:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage} on {args.world_size} processes"
    if args.fsdp or launched_with("fsdp"):
        return f"FSDP on {args.world_size} processes"
    return "one process or DDP"


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One phrase for each entry that differs."""

    def shown(value: Any) -> str:
        return "not set" if value is None else str(value)

    keys = [key for key in saved if key in now and saved[key] != now[key]]
    return [f"{key} was {shown(saved[key])} and is now {shown(now[key])}" for key in keys]


def batch_layout(args: TrainingArguments) -> dict[str, int]:
    return {
        "per_device_train_batch_size": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "rows_per_step": rows_per_step(args),
    }


def keep_batch(args: TrainingArguments, saved: dict[str, int]) -> None:
    """On another number of processes, keep the rows per step, and so the order of and the place in the data."""
    rows = saved["rows_per_step"]
    if rows_per_step(args) == rows:
        return
    if any(getattr(args, key) != value for key, value in saved.items() if key != "rows_per_step"):
        raise UserError(
            f"This run takes {rows} rows per step, and this command {rows_per_step(args)}. Continue it with "
            f"--per_device_train_batch_size {saved['per_device_train_batch_size']} "
            f"--gradient_accumulation_steps {saved['gradient_accumulation_steps']}, or choose another --output_dir."
        )
    share = max(1, round(rows / args.world_size))
    size = max(size for size in range(1, args.per_device_train_batch_size + 1) if share % size == 0)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, share // size
    if rows_per_step(args) == rows:
        logger.info("Keeping %d rows per step: %d per process, accumulated %d times.", rows, size, share // size)
    else:
        logger.warning(
            "%d rows per step do not divide among %d processes. Going on with %d, so some rows of this epoch are "
            "repeated or skipped.",
            *(rows, args.world_size, rows_per_step(args)),
        )
