"""A job's record: how its result is made, and what must stay the same for another command to continue it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from hf_emonavi.data.tokens import tokenizer_digest
from hf_emonavi.models.base import folder_digest, locate
from hf_emonavi.runs.records import Identity, Record, record_of
from hf_emonavi.runs.trained import require_base
from hf_emonavi.tasks.regression import Regression
from hf_emonavi.training.job import Job
from hf_emonavi.training.judges import JUDGES
from hf_emonavi.training.options import LORA_DEFAULTS

OPTION_KEYS = (
    "shard",
    "train_weights",
    "last_turn_only",
    "dpo_beta",
    "src_lang",
    "tgt_lang",
    "dtype",
    "blocks",
    "load_in_4bit",
    *LORA_DEFAULTS,
)
# The arguments that change training, or that a checkpoint would silently override.
TRAINING_KEYS = (
    *("optim", "optim_args", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha"),
    *("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last"),
)
# For these, leaving the flag out means something else than giving its default.
GIVEN_KEYS = ("learning_rate", "lr_scheduler_type", "adam_beta1", "adam_beta2", "max_grad_norm", "bf16", "fp16")
# A record keeps no setting of one command or one machine, no secret, and no leave to run code.
UNRECORDED = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "time_limit", "trust_remote_code"),
    *("num_processes", "engine", "deepspeed", "fsdp", "push_to_hub", "hub_", "parallelism_config"),
)


def new_record(job: Job) -> Record:
    model, adapter = job.base.identity(), job.earlier_adapter
    parent = record_of(adapter or (Path(job.base.name) if job.base.is_local else None), standalone=True)
    if adapter:
        require_base(adapter, job.base)
    return Record(
        _identity(job, model),
        settings=_settings(job),
        task=job.task.name,
        labels=list(job.task.labels),
        units=dataclasses.asdict(job.task.units) if isinstance(job.task, Regression) else {},
        chat=job.train.kind() in ("chat", "preference"),
        system=_system_prompt(job),
        base=model,
        base_name=job.base.name,
        began_from=str(adapter.absolute()) if adapter else None,
        origin=parent.origin or model,
        stages=list(job.stage.names),
        history=parent.history,
        engine=job.engine.name,
        batch=job.batch,
        split=dataclasses.asdict(job.split),
        validation_size=len(job.schedule.validation_rows),
    )


def _settings(job: Job) -> dict[str, Any]:
    """Flags that give the same job from any working directory."""
    options = job.options
    settings = dict(vars(options)) | job.given
    settings |= {
        "model_name_or_path": job.base.origin,
        "dataset_name": options.dataset_name and locate(options.dataset_name),
        "max_length": job.encoder.max_length,
        "regression": job.task.name == "regression",
        "chat_template": options.chat_template and job.base.tokenizer.chat_template,
        "metric": options.metric if options.metric in JUDGES else None,
    }
    for key in ("train_file", "eval_file"):
        settings[key] = [os.path.abspath(os.path.expanduser(name)) for name in settings[key] or ()] or None
    kept = {key: value for key, value in settings.items() if value is not None and not key.startswith(UNRECORDED)}
    return dict(json.loads(json.dumps(kept, default=str)))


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
        "--max_length": job.encoder.max_length,
        "--regression": job.task.name == "regression",
        "--metric": job.judge and job.judge.name,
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
    )
