"""The flags that fit a run to the hardware, and the precision to use."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import TrainingArguments

from hf_emonavi.data.options import option

logger = logging.getLogger(__name__)

HALF = {"bf16": "bfloat16", "fp16": "float16"}
NARROWEST_IN_BF16 = 256  # On a CPU, a narrower model spends more on casting than it saves on products.
OVERFLOW_IN_FP16 = ("gemma", "t5", "mt5", "umt5")


@dataclass(frozen=True)
class HardwareOptions:
    attn_implementation: str | None = option(None, "As in Transformers: sdpa, flash_attention_2, eager and so on.")
    tokens_per_pass: int | None = option(None, "The most tokens in a micro-batch. (default: as many as fit)")
    num_processes: int | None = option(None, "How many processes train. (default: one for each visible GPU)")
    engine: Literal["ddp", "fsdp2", "zero1", "zero2", "zero3"] | None = option(
        None, "How they share the work. (default: ddp if the model fits one GPU, and else fsdp2)"
    )


def chose_precision(given: dict[str, Any]) -> bool:
    # `accelerate launch` sets "no" when nobody asked, so that is not a choice. A DeepSpeed file states its own.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    return bool({"bf16", "fp16", "deepspeed"} & given.keys()) or launched


def gpu_has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bf16() -> bool:
    """AVX-512 bf16, which every CPU with AMX has too."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def settle_precision(args: TrainingArguments, given: dict[str, Any], config: Any, dtype: str) -> None:
    """Choose the mixed precision that depends on the model: bf16 on a CPU, and fp16 on a GPU without bf16."""
    if chose_precision(given) or args.mixed_precision != "no" or args.deepspeed_plugin is not None or dtype != "auto":
        return
    width = getattr(config.get_text_config(), "hidden_size", 0)
    has_fp16 = args.device.type == "cuda" and torch.cuda.get_device_capability(args.device)[0] >= 7
    if args.device.type == "cpu" and cpu_has_bf16() and width >= NARROWEST_IN_BF16:
        args.mixed_precision, args.bf16 = "bf16", True
    elif has_fp16 and not config.model_type.startswith(OVERFLOW_IN_FP16):
        args.mixed_precision, args.fp16 = "fp16", True
    if args.mixed_precision != "no":
        logger.info("Computing in %s. --%s false keeps fp32.", args.mixed_precision, args.mixed_precision)


def weights_dtype(asked: str, lora: bool, mixed_precision: str) -> str:
    """A frozen base needs no more precision than is computed with."""
    return asked if asked != "auto" else HALF.get(mixed_precision, "float32") if lora else "float32"


def computing_in(mixed_precision: str, device: torch.device) -> torch.autocast:
    half = getattr(torch, HALF.get(mixed_precision, "bfloat16"))
    return torch.autocast(device.type, half, enabled=mixed_precision in HALF)
