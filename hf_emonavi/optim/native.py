"""The CPU kernel, which is compiled when the package is installed, if there is a compiler."""

from __future__ import annotations

import struct

import torch

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.reference import Move

try:
    from hf_emonavi.optim import _native
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True


def accepts(block: Block) -> bool:
    return AVAILABLE and block.suits_kernels() and block.weights[0].is_cpu


def _arguments(block: Block, moments: bool) -> tuple[bytes, bool, int]:
    table = block.addresses(moments)
    return struct.pack(f"{len(table)}q", *table), rounding.is_narrow(block.weights[0]), torch.get_num_threads()


def measure(block: Block) -> tuple[float, float, float]:
    return _native.measure(*_arguments(block, moments=False))


def update(block: Block, move: Move) -> None:
    scalars, phases = struct.pack("9f", *move.for_kernels()), struct.pack("4i", *rounding.phases(move.step))
    _native.update(*_arguments(block, moments=True), scalars, phases)
    torch.autograd.graph.increment_version(block.weights)
