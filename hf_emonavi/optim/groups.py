"""What sets tensors apart: their rate group, their rate scale, and which factor of LoRA they are."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import BODY, HEAD
from hf_emonavi.optim.sharding.dtensor import whole

Group = dict[str, Any]

SLOWEST, FASTEST = 1 / 8, 16.0
FAR_ABOVE = 8.0  # times the median matrix's size
LEAST_SHARE = 0.01  # of the weights, so that an odd small table does not count
# A head with this many classes steps like a factor A, so that the classes that a batch lacks are not crowded out.
# Fewer gain nothing by it, and the cost grows with the cube of their number.
MATRIX_CLASSES = range(32, 257)
RANK_AXES = {"A": 0, "B": 1}
_FACTOR = re.compile(r"(?:^|\.)lora_([AB])(?:\.|$)")


@dataclass
class Part:
    """The tensors of a parameter group that have one rate scale and one direction."""

    group: Group
    params: list[Tensor]
    scale: float = 1.0
    rank_axes: list[int] = field(default_factory=list)  # for the matrix direction: the axis of each one's rank


def rate_group(group: Group, options: Options) -> str:
    return group.get("rate_group") or (HEAD if group["head"] and options.head_rate else BODY)


def factor_named(name: str) -> str:
    """Which factor of LoRA a parameter is, by PEFT's names, or "". An embedding's, with sparse gradients, is none."""
    return found[1] if (found := _FACTOR.search(name)) else ""


def wants_matrix_direction(group: Group, options: Options) -> bool:
    """For those of the group's tensors that are LoRA's factors. A rate that the user gave was meant for Adam's."""
    unasked = options.direction == "auto" and group["automatic"] and not options.signed_loss
    return options.is_adam and (unasked or options.direction == "matrix")


def size(param: Tensor) -> float:
    """The root mean square of a whole parameter. Of a sharded one, every process must ask."""
    norm = torch.linalg.vector_norm(param.detach(), dtype=torch.promote_types(param.dtype, torch.float32))
    return float(whole(norm)) / math.sqrt(param.numel() or 1)


def far_apart(params: Sequence[Tensor]) -> bool:
    """Whether some matrices are far larger than most, as they are after pretraining by steps in proportion to size.

    Adafactor left T5's hundreds of times apart. One rate is too high for the smallest and hardly moves the largest.
    """
    sized = [(found, param.numel()) for param in params if param.ndim > 1 and (found := size(param)) > 0]
    median = statistics.median([found for found, _ in sized] or [0.0])
    return sum(n for found, n in sized if found >= FAR_ABOVE * median) > LEAST_SHARE * sum(n for _, n in sized)


def from_sizes(sizes: Sequence[float]) -> tuple[float, ...]:
    """Each size over the median, as a power of 2 so that tensors share blocks. A size of 0 gets a scale of 1."""
    usable = [value for value in sizes if 0 < value < math.inf]
    median = statistics.median(usable or [1.0])
    ratios = (min(max(value / median, SLOWEST), FASTEST) if 0 < value < math.inf else 1.0 for value in sizes)
    return tuple(2.0 ** round(math.log2(ratio)) for ratio in ratios)


def split(groups: Sequence[Group], scales: Sequence[float], factors: Sequence[str], options: Options) -> Iterator[Part]:
    """`scales` and `factors` follow the order of the parameters, and may end before them."""
    first = 0
    for group in groups:
        params, wanted = group["params"], wants_matrix_direction(group, options)
        own = slice(first, first := first + len(params))
        if not (scales or (wanted and (factors or "lora" in group))):
            yield Part(group, params)
            continue
        parts: dict[tuple[float, bool], Part] = {}
        marks = repeat(group["lora"]) if "lora" in group else chain(factors[own], repeat(""))
        for param, scale, factor in zip(params, chain(scales[own], repeat(1.0)), marks, strict=False):
            is_factor = bool(wanted and factor and param.ndim == 2 and param.numel())
            part = parts.get((scale, is_factor)) or parts.setdefault((scale, is_factor), Part(group, [], scale))
            part.params.append(param)
            part.rank_axes += [RANK_AXES[factor]] if is_factor else []
        yield from parts.values()
