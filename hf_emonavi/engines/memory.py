"""Estimate the memory of a micro-batch, and choose the size that fits."""

import math
import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from hf_emonavi.control.options import Options
from hf_emonavi.optim import state_bytes
from hf_emonavi.training.chunks import MOST_LOGITS

GB = 1e9
USABLE = 0.9  # The rest of the free memory is for fragments and the libraries' workspaces.
LOGIT_BYTES = 14  # A logit in half precision, then in fp32, its log-probability and its gradient.
MOST_TOKENS = {"cpu": 4096}  # Larger micro-batches are no faster there.
EFFICIENT_TOKENS = 1024  # A smaller micro-batch leaves a GPU idle for longer than checkpointing takes.


@dataclass(frozen=True)
class Plan:
    tokens: int  # The most in a micro-batch, unless a single row is longer.
    checkpointing: bool


def training_bytes(optimizer: Options | None, lora: bool, element: int) -> float:
    """What a trained weight's gradient and optimizer state take. Without EmoNAVI's options, the state is AdamW's."""
    return element + (state_bytes(optimizer, lora, element) if optimizer else 2 * element)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return float(torch.cuda.mem_get_info(device)[0] + cached)
    return float(psutil.virtual_memory().available) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def token_bytes(config: Any, element: int, longest: int, checkpointing: bool, chunked: bool) -> float:
    """What a token's activations take at the peak, with `element` bytes to a number."""
    config = config.get_text_config()
    width, blocks = _size(config, "hidden_size") or 1024, _size(config, "num_hidden_layers") or 1
    inner = _size(config, "intermediate_size", "ffn_dim", "n_inner", "hidden_dim") or 4 * width
    if experts := _size(config, "num_experts_per_tok"):
        each = _size(config, "moe_intermediate_size") or inner
        inner = experts * (each + width) + _size(config, "shared_expert_intermediate_size")
    heads = _size(config, "num_attention_heads") * _size(config, "head_dim") or width
    # Norms keep fp32 copies. Attention keeps its inputs and output, padded and not; a gated MLP keeps four results.
    block = element * (4 * width + 6 * heads + 4.5 * inner) + 8 * width
    if config._attn_implementation == "eager":  # It keeps every score, in fp32 too.
        block += _size(config, "num_attention_heads") * longest * (4 + 2 * element)
    kept = blocks * element * width + 1.5 * block if checkpointing else (blocks + 0.5) * block
    return kept + (0 if chunked else LOGIT_BYTES * _size(config, "vocab_size"))


def chunk_bytes(device: torch.device) -> float:
    return LOGIT_BYTES * MOST_LOGITS.get(device.type, MOST_LOGITS["cpu"])


def choose(
    config: Any,
    free: float,
    device: torch.device,
    element: int,
    longest: int,
    chunked: bool,
    checkpointing: bool | None,
) -> Plan:
    """Small micro-batches cost nothing, and checkpointing a third more work, so it is chosen only for want of room."""
    room = USABLE * free - chunk_bytes(device)
    if checkpointing is None:
        wanted = longest if device.type == "cpu" else max(longest, EFFICIENT_TOKENS)
        checkpointing = room < wanted * token_bytes(config, element, longest, False, chunked)
    tokens = min(
        room / token_bytes(config, element, longest, checkpointing, chunked), MOST_TOKENS.get(device.type, math.inf)
    )
    # A power of two, so that a resumed run with a little more or less memory still adds in the same order.
    return Plan(2 ** int(math.log2(max(1, tokens))), checkpointing)


def _size(config: Any, *names: str) -> int:
    """The first of these settings that the configuration has; its largest if it is set block by block."""
    value = next((value for name in names if (value := getattr(config, name, None))), 0)
    return int(max(value) if isinstance(value, list | tuple) else value)
