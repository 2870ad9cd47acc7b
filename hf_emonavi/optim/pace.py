"""Steps in proportion to each tensor's size, for models that were pretrained with such steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.optim.move import Group

SLOWEST, FASTEST = 1 / 8, 16.0


def size(param: Tensor) -> float:
    """The root mean square of a whole parameter. Of a sharded one, every process must ask."""
    norm = torch.linalg.vector_norm(param.detach(), dtype=torch.promote_types(param.dtype, torch.float32))
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm) / math.sqrt(param.numel() or 1)


def from_sizes(sizes: Sequence[float]) -> tuple[float, ...]:
    """Each size over the median, as a power of 2 so that tensors share blocks. A size of 0 gets a pace of 1."""
    usable = [value for value in sizes if 0 < value < math.inf]
    median = statistics.median(usable or [1.0])
    ratios = (min(max(value / median, SLOWEST), FASTEST) if 0 < value < math.inf else 1.0 for value in sizes)
    return tuple(2.0 ** round(math.log2(ratio)) for ratio in ratios)


def split(groups: Sequence[Group], paces: Sequence[float]) -> Iterator[Group]:
    """Each group as one group for each pace. `paces` follows the order of the parameters; any past its end have 1."""
    remaining = chain(paces, repeat(1.0))
    for group in groups:
        parts: dict[float, list[Tensor]] = {}
        for param, pace in zip(group["params"], remaining, strict=False):
            parts.setdefault(pace, []).append(param)
        yield from ({**group, "params": params, "pace": pace} for pace, params in parts.items())
