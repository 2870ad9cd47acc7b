"""Settings of the distributed engines that would replace EmoNAVI or mislead it: each is corrected or refused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from transformers import Trainer

from hf_emonavi.control.members import MEMBERS, refusal_of_shards
from hf_emonavi.trainer.settings import Settings, substituted

_ZERO = "zero_optimization."
# Setting, the test for a value that is refused, and what to do about it.
_DEEPSPEED: tuple[tuple[str, Callable[[Any], Any], str], ...] = (
    ("optimizer", bool, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "stage", lambda stage: stage not in (1, 2, 3), "Use stage 1, 2 or 3, or DDP in place of stage 0."),
    (_ZERO + "offload_optimizer.device", lambda device: device == "nvme", "Offload to 'cpu'."),
    (_ZERO + "offload_param.device", lambda device: device == "nvme", "Offload to 'cpu'."),
    (_ZERO + "offload_optimizer.ratio", lambda ratio: ratio not in (None, 1), "Adam would train a part: remove it."),
    (_ZERO + "offload_optimizer.super_offload", bool, "It would replace EmoNAVI: remove it."),
    (_ZERO + "zenflow", lambda block: block is not None, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "reflow", lambda block: block is not None, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "mics_shard_size", lambda size: (size or 0) > 0, "Remove it."),
    (_ZERO + "zero_hpz_partition_size", lambda size: (size or 1) > 1, "Remove it."),
    (_ZERO + "elastic_checkpoint", bool, "Such checkpoints lose EmoNAVI's state: remove it."),
    ("checkpoint.load_universal", bool, "Such checkpoints lose EmoNAVI's state: remove it."),
    ("tensor_parallel.autotp_size", lambda size: (size or 1) > 1, "Remove it."),
    ("torch_autocast.enabled", bool, "Use the bf16 or fp16 block."),
    ("bf16.bf16_master_weights_and_grads", bool, "Small updates would be lost: remove it."),
    ("fp16.fp16_master_weights_and_grads", bool, "Small updates would be lost: remove it."),
)


def checked(trainer: Trainer, settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Raise a ValueError that names any setting that is refused. The corrections hold within the returned context."""
    state = trainer.accelerator.state
    if state.distributed_type in ("XLA", "MEGATRON_LM"):
        raise ValueError(f"EmoNAVI does not support distributed_type {state.distributed_type.value}.")
    for name in ("tp_size", "cp_size", "sp_size"):
        if (getattr(getattr(state, "parallelism_config", None), name, None) or 1) > 1:
            raise ValueError(f"EmoNAVI does not support parallelism_config.{name} above 1. Use DDP, FSDP2 or ZeRO.")
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise ValueError("EmoNAVI does not support a model loaded with distributed_config. Use DDP, FSDP2 or ZeRO.")
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("EmoNAVI does not support FSDP1. Set fsdp_version to 2.")
    if (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled) and not MEMBERS[settings.options.member].elementwise:
        raise ValueError(refusal_of_shards(settings.options.member))
    if not trainer.is_deepspeed_enabled:
        return contextlib.nullcontext()

    config = state.deepspeed_plugin.hf_ds_config
    for name, is_refused, advice in _DEEPSPEED:
        if is_refused(config.get_value(name)):
            raise ValueError(f"EmoNAVI does not support this value of the DeepSpeed setting {name!r}. {advice}")
    if "scheduler" in config.config and settings.options.lr is None:
        raise ValueError(
            "The DeepSpeed setting 'scheduler' gives rates of its own. Remove the block, or set learning_rate."
        )
    if trainer.optimizer is not None:
        raise ValueError("Under DeepSpeed, EmoNAVI trains once per Trainer. Build a new Trainer to train again.")
    # EmoNAVI clips, after it has measured the gradient; and with offloading, Accelerate would swap in its own Adam.
    return substituted(config.config, {"gradient_clipping": 0.0, "zero_force_ds_cpu_optimizer": False})
