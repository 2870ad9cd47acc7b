"""What makes two commands the same run, and how they differ if they are not."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_emonavi.data.tokens import tokenizer_digest
from hf_emonavi.errors import UserError
from hf_emonavi.models.base import commit_of, folder_digest
from hf_emonavi.runs.records import Identity, Record, record_of
from hf_emonavi.runs.trained import require_base
from hf_emonavi.training.arguments import launched_with
from hf_emonavi.training.job import Job
from hf_emonavi.training.options import LORA_DEFAULTS, default_output_dir
from hf_emonavi.training.schedule import rows_per_step

logger = logging.getLogger(__name__)

OPTION_KEYS = ("dtype", "blocks", "load_in_4bit", *LORA_DEFAULTS)
# The arguments that a checkpoint would silently override, or that move the place in the data.
TRAINING_KEYS = (
    "optim",
    "optim_args",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "weight_decay",
    "adam_epsilon",
    "label_smoothing_factor",
    "seed",
    "data_seed",
    "train_sampling_strategy",
    "dataloader_drop_last",
)
# For these, leaving the flag out means something else than giving its default.
GIVEN_KEYS = ("learning_rate", "lr_scheduler_type", "adam_beta1", "adam_beta2", "max_grad_norm")


def begun_revision(recipe: str, values: dict[str, Any]) -> dict[str, str]:
    """The commit of a Hub model that the run, or its adapter, began with. A later commit is another model."""
    own = None if values.get("overwrite_output_dir") else values.get("output_dir", default_output_dir(recipe))
    folders = [] if values.get("model_revision") else [values.get("resume_from_checkpoint"), own, values.get("adapter")]
    for folder in filter(None, folders):
        if commit := commit_of(record_of(Path(folder).expanduser()).base, values.get("model_name_or_path", "")):
            return {"model_revision": commit}
    return {}


def new_record(job: Job) -> Record:
    model, parent = job.base.identity(), record_of(job.parent(), standalone=True)
    if adapter := job.options.adapter or job.stage.under:
        require_base(Path(adapter), job.base)
    return Record(
        _identity(job, model),
        task=job.task.name,
        labels=list(job.task.labels),
        chat=job.train.kind() in ("chat", "preference"),
        system=_system_prompt(job),
        base=model,
        base_name=job.base.name,
        origin=parent.origin or model,
        stages=list(job.stage.names),
        history=parent.history,
        engine=engine(job.args),
        batch=batch_layout(job.args),
        teaches_eos=True,
        replays_seen=True,
    )


def _system_prompt(job: Job) -> str | None:
    """The one that all chats start with."""
    shared = None
    for messages in filter(None, (row["messages"] for row in job.train.each())):
        if messages[0]["role"] not in ("system", "developer") or shared not in (None, messages[0]["content"]):
            return None
        shared = messages[0]["content"]
    return shared


def _identity(job: Job, model: str) -> Identity:
    options, stage = dict(vars(job.options)), job.stage
    if job.options.adapter:  # Its digest covers its settings.
        options = {key: value for key, value in options.items() if key not in LORA_DEFAULTS}
    flags = {
        "--max_length": job.base.max_length(),
        **job.options.identity(),
        **{f"--{key}": options[key] for key in OPTION_KEYS if key in options},
        **{f"--{key}": getattr(job.args, key) for key in TRAINING_KEYS},
        **{f"--{key}": job.given.get(key) for key in GIVEN_KEYS},
    }
    return Identity(
        recipe=job.recipe,
        model=model,
        adapter=job.options.adapter and folder_digest(Path(job.options.adapter)),
        tokenizer=tokenizer_digest(job.base.tokenizer),
        train_data=job.train.identity(),
        held_out_data=job.held_out.identity() if job.held_out else "taken from the training data",
        earlier_stages=list(stage.names[:-1]) if stage.names else None,
        frozen_adapter=folder_digest(stage.under) if stage.under else None,
        replay=stage.replay,
        flags=json.loads(json.dumps(flags)),
        notes_unset=True,
    )


def engine(args: TrainingArguments) -> str:
    """The layout of a checkpoint. Each suits any number of processes."""
    if args.deepspeed_plugin is not None:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage} on {args.world_size} processes"
    if args.fsdp or launched_with("fsdp"):
        return "FSDP"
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
