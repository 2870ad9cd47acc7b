"""The CPU kernel, which is compiled when the package is installed, if there is a compiler."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.move import Move

try:
    from hf_emonavi.optim.backends import _native
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

PATH = "native"


def accepts(block: Block) -> bool:
    return AVAILABLE and block.weights[0].is_cpu and block.suits_kernels()


def _arguments(block: Block, table: list[int]) -> tuple[bytes, bool, int]:
    return struct.pack(f"{len(table)}q", *table), rounding.is_narrow(block.weights[0]), torch.get_num_threads()


def measure(block: Block) -> Tensor:
    return torch.tensor(_native.measure(*_arguments(block, block.table())), dtype=torch.float64, device="cpu")


def update(block: Block, move: Move) -> Tensor:
    scalars = struct.pack("11f", 1 / move.divisor, *move.for_kernels())
    phases = struct.pack("4i", *rounding.phases(move.step))
    arguments = _arguments(block, block.table(*block.kernel_columns(move.buffers)))
    torch.autograd.graph.increment_version(block.weights)  # before the kernel drives their records out of the cache
    return torch.tensor(_native.update(*arguments, scalars, phases), dtype=torch.float64, device="cpu")
