"""Writing float32 results into 16-bit tensors so that small changes are not lost.

A dither is added to the bits that are about to be cut off, which makes the rounding unbiased. It is a hash of the
element's index plus a phase that turns by an irrational share each step. So no random state exists, replicas stay
identical, a resume is exact, and a steady run of small changes adds up almost without noise.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

# One turn per step for each of the weight, the two moments and the average: the fractions of φ, √2, √3 and √7.
_TURNS = [int(root % 1 * 2**32) for root in ((1 + math.sqrt(5)) / 2, math.sqrt(2), math.sqrt(3), math.sqrt(7))]
# The float32 bits that each type lacks, and a factor that lines its subnormal numbers up with float32's.
_FORMS = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _FORMS


def wide(tensor: Tensor) -> Tensor:
    """The tensor in the precision that arithmetic is done in."""
    return tensor.float() if is_narrow(tensor) else tensor


def phases(step: int) -> list[int]:
    """As int32, for the weight, the first moment, the second moment and the average."""
    return [(step * turn + 2**31) % 2**32 - 2**31 for turn in _TURNS]


def hashes(start: int, count: int, device: torch.device) -> Tensor:
    """For `count` elements from the even index `start` on. Pairs share one, which halves a kernel's work on it."""
    first = (start // 2 + 2**31) % 2**32 - 2**31
    mixed = torch.arange((count + 1) // 2, dtype=torch.int32, device=device).add_(first).mul_(0x2C1B3C6D)
    mixed.bitwise_xor_((mixed >> 15) & 0x1FFFF).mul_(0x297A2D39)  # int32 arithmetic wraps around
    return torch.stack([mixed, mixed], 1).view(-1)[:count]


def rounded(value: Tensor, dtype: torch.dtype, hashed: Tensor, phase: int) -> Tensor:
    """One of the two neighbours of each float32 value in `dtype`, the nearer one the more often."""
    cut, factor = _FORMS[dtype]
    dither = ((hashed + phase) >> (32 - cut)) & (2**cut - 1)
    bits = ((value * factor).view(torch.int32) + dither.view(value.shape)) & -(2**cut)
    return (bits.view(torch.float32) / factor).to(dtype)


def write(target: Tensor, value: Tensor, step: int, name: str) -> None:
    """`target.copy_(value)`, with dithered rounding if the target has 16 bits. `name` is its key in the state."""
    if is_narrow(target):
        stream = {"weight": 0, "average": 3}.get(name, 2 if name.endswith("_sq") else 1)
        value = rounded(value, target.dtype, hashes(0, target.numel(), target.device), phases(step)[stream])
    target.copy_(value)
