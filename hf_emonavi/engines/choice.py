"""Which engine the arguments, or the launcher, ask for."""

import os
from typing import TYPE_CHECKING, Any

from transformers import TrainingArguments

from hf_emonavi.engines.engine import Engine
from hf_emonavi.engines.fsdp import Fsdp
from hf_emonavi.engines.zero import Zero

if TYPE_CHECKING:
    from transformers import Trainer


def sharding_requested(given: dict[str, Any]) -> bool:
    """Before there are arguments."""
    return any(given.get(engine) or _launched_with(engine) for engine in ("fsdp", "deepspeed"))


def engine_for(args: TrainingArguments) -> Engine:
    """Before there is a Trainer."""
    fsdp = args.fsdp or _launched_with("fsdp")
    return (Zero if args.deepspeed_plugin is not None else Fsdp if fsdp else Engine)(args)


def engine_of(trainer: "Trainer") -> Engine:
    return (Zero if trainer.is_deepspeed_enabled else Fsdp if trainer.is_fsdp_enabled else Engine)(trainer.args)


def _launched_with(engine: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{engine.upper()}", "").lower() == "true"
