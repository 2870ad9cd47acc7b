"""Writing float32 results into 16-bit tensors so that small changes are not lost.

A dither is added to the bits that are about to be cut off, which makes the rounding unbiased. It is a hash of the
element's index plus a phase that turns by an irrational share each step. So no random state exists, replicas stay
identical, a resume is exact, and a steady run of small changes adds up almost without noise.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

# One turn per step for each of the weight, the two moments and the average: the fractions of φ, √2, √3 and √7.
_TURNS = [int(root % 1 * 2**32) for root in ((1 + math.sqrt(5)) / 2, math.sqrt(2), math.sqrt(3), math.sqrt(7))]
# The float32 bits that each type lacks, and a factor that lines its subnormal numbers up with float32's.
_FORMS = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}
PERIOD = 2**16  # elements after which the hash repeats, so that a step can work out its dithers once


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _FORMS


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _FORMS else dtype


def widest(device: torch.device) -> torch.dtype:
    """For sums."""
    return torch.float32 if device.type == "mps" else torch.float64


def wide(tensor: Tensor) -> Tensor:
    """The tensor in the precision that arithmetic is done in."""
    return tensor.float() if is_narrow(tensor) else tensor


def phases(step: int) -> list[int]:
    """As int32, for the weight, the first moment, the second moment and the average."""
    return [(step * turn + 2**31) % 2**32 - 2**31 for turn in _TURNS]


@functools.cache
def _hashes(device: torch.device) -> Tensor:
    """One period. Pairs of elements share a hash, which halves a kernel's work on it."""
    mixed = (torch.arange(PERIOD, dtype=torch.int32, device="cpu") >> 1).mul_(0x2C1B3C6D)  # int32 wraps around
    return mixed.bitwise_xor_((mixed >> 15) & 0x1FFFF).mul_(0x297A2D39).to(device)


class Dither:
    """The writes of one step."""

    def __init__(self, step: int, device: torch.device) -> None:
        self.phases, self.device = phases(step), device
        self._made: dict[tuple[int, int], Tensor] = {}

    def _bits(self, key: str, cut: int, start: int, count: int) -> Tensor:
        stream, start = {"weight": 0, "average": 3}.get(key, 2 if key.endswith("_sq") else 1), start % PERIOD
        if (stream, cut) not in self._made or self._made[stream, cut].numel() < start + count:
            period = ((_hashes(self.device)[: start + count] + self.phases[stream]) >> (32 - cut)) & (2**cut - 1)
            self._made[stream, cut] = period.repeat(-(-(start + count) // PERIOD))
        return self._made[stream, cut][start : start + count]

    def write(self, targets: list[Tensor], values: Tensor, key: str, start: int = 0) -> None:
        """Copy contiguous `values`, which this spoils, into tensors of one shape.

        In 16 bits each becomes one of its two neighbours, the nearer one the more often. `key` is the targets' name in
        the state, and `start` the index of their first element, if they are pieces.
        """
        like = targets[0]
        if is_narrow(like):
            cut, factor = _FORMS[like.dtype]
            bits = (values if factor == 1 else values.mul_(factor)).view(len(targets), like.numel()).view(torch.int32)
            bits.add_(self._bits(key, cut, start, like.numel())).bitwise_and_(-(2**cut))
            values = values if factor == 1 else values.div_(factor)
        if len(targets) == 1:
            like.copy_(values.view(like.shape))
        else:
            torch._foreach_copy_(targets, values.view(len(targets), *like.shape).to(like.dtype).unbind())


def write(target: Tensor, value: Tensor, step: int, key: str) -> None:
    """`Dither.write` for one whole tensor. It leaves `value` alone."""
    if is_narrow(target):
        Dither(step, target.device).write([target], value.clone(memory_format=torch.contiguous_format), key)
    else:
        target.copy_(value)
