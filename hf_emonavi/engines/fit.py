"""Whether a model can be trained on a device at all, judged before its weights are loaded."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers.pytorch_utils import Conv1D

from hf_emonavi.control.options import Options
from hf_emonavi.engines import memory
from hf_emonavi.engines.hardware import weights_dtype
from hf_emonavi.engines.memory import GB, USABLE
from hf_emonavi.errors import UserError

FOUR_BITS = 0.5625  # Bytes per weight, with an fp32 scale for every 64.


@dataclass(frozen=True)
class Need:
    """The memory that a run needs on each device. `model` has no weights, and `lora_rank` is None for `full`."""

    model: Any
    dtype: str
    mixed_precision: str
    lora_rank: int | None
    four_bits: bool = False
    trained_share: float = 1.0
    optimizer: Options | None = None  # EmoNAVI's

    def for_weights(self) -> float:
        """With the gradients and the optimizer's state."""
        lora = self.lora_rank is not None
        element = getattr(torch, weights_dtype(self.dtype, lora, self.mixed_precision)).itemsize
        head, total = self.model.get_output_embeddings(), sum(weight.numel() for weight in self.model.parameters())
        layers = [m.weight for m in self.model.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
        spared = sum(weight.numel() for weight in layers) * (element - FOUR_BITS) if self.four_bits else 0
        adapter = (self.lora_rank or 0) * sum(sum(weight.shape) for weight in layers)
        each = memory.training_bytes(self.optimizer, lora, 4 if lora else element)
        trained = adapter * (4 + each) if lora else total * each
        return float(total * element - spared + self.trained_share * trained)

    def to_train(self, longest: int) -> float:
        """With one row of `longest` tokens, and gradient checkpointing."""
        element = 4 if self.mixed_precision == "no" else 2
        row = longest * memory.token_bytes(self.model.config, element, longest, checkpointing=True, chunked=True)
        return self.for_weights() + row + memory.chunk_bytes(torch.device("cuda"))


def capacity(device: torch.device) -> float:
    """A CPU's memory may be freed or swapped, so all of it counts."""
    return memory.free_bytes(device) if device.type == "cuda" else float(psutil.virtual_memory().total)


def require_fit(need: Need, name: str, device: torch.device, shards: int) -> None:
    """Refuse a run whose weights and state alone are too large, and say what would fit instead."""
    room, needed = capacity(device), need.for_weights() / shards
    if needed <= room:
        return
    lora = dataclasses.replace(need, lora_rank=need.lora_rank or 16)
    ways = {"`emonavi lora`": lora} if need.lora_rank is None else {}
    if not need.four_bits:
        ways["`emonavi lora --load_in_4bit`"] = dataclasses.replace(lora, four_bits=True)
    sizes = {way: other.to_train(1024) for way, other in ways.items()}
    advice = [f"{way} (about {size / GB:,.1f} GB)" for way, size in sizes.items() if size <= room]
    count = int(need.for_weights() / (USABLE**2 * room)) + 1
    advice.append(f"--engine fsdp2 on {count} or more GPUs of {room / GB:,.0f} GB")
    raise UserError(
        f"{name} needs {needed / GB:,.1f} GB for its weights and the optimizer, and {device} has {room / GB:,.1f} GB. "
        f"What would fit: {'; '.join(advice)}."
    )
