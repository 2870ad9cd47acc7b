"""What makes two commands the same run, and how they differ if they are not."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_emonavi.data.tokens import tokenizer_digest
from hf_emonavi.errors import UserError
from hf_emonavi.models.base import folder_digest
from hf_emonavi.recipes.arguments import launched_with
from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.options import LORA_DEFAULTS
from hf_emonavi.recipes.schedule import rows_per_step
from hf_emonavi.runs.records import record_of

logger = logging.getLogger(__name__)

OPTION_KEYS = ("dtype", "blocks", "load_in_4bit", *LORA_DEFAULTS)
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


def new_record(job: Job) -> dict[str, Any]:
    """What is stored with a run and each of its checkpoints. It holds no local path."""
    model = job.base.identity()
    parent = record_of(job.parent(), standalone=True)
    if (job.options.adapter or job.stage.under) and parent.get("base") not in (None, model):
        raise UserError(f"The adapter {job.parent()} is for another model: {parent['base']}, and this is {model}.")
    return {
        "identity": json.loads(json.dumps(_identity(job, model))),
        "engine": engine(job.args),
        "batch": batch_layout(job.args),
        "base": model,
        "origin": parent.get("origin") or model,  # The model at the start of all stages and merges.
        "chat": job.train.kind() == "chat",
        "labels": job.corpus.labels,
        "stages": job.stage.names,
        "history": parent.get("history", []),
    }


def _identity(job: Job, model: str) -> dict[str, Any]:
    """All that must stay the same for a run to be continued."""
    options = dataclasses.asdict(job.options)
    return {
        "the recipe": job.recipe,
        "the model": model,
        "the adapter": job.options.adapter and folder_digest(Path(job.options.adapter)),
        "the tokenizer or its chat template": tokenizer_digest(job.base.tokenizer),
        "the training data": job.train.identity(),
        "the held-out data": job.held_out.identity() if job.held_out else "taken from the training data",
        "--max_length": job.base.max_length(),
        **job.options.identity(),
        **{f"--{key}": options[key] for key in OPTION_KEYS if key in options},
        **{f"--{key}": getattr(job.args, key) for key in TRAINING_KEYS},
        **{f"--{key}": job.given.get(key) for key in GIVEN_KEYS},
        **job.stage.identity,
    }


def engine(args: TrainingArguments) -> str:
    """The layout of a checkpoint. Only that of one process and of DDP suits any number of processes."""
    if args.deepspeed_plugin is not None:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage} on {args.world_size} processes"
    if args.fsdp or launched_with("fsdp"):
        return f"FSDP on {args.world_size} processes"
    return "one process or DDP"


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
