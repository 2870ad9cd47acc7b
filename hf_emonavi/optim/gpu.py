"""The path on Triton kernels. With TRITON_INTERPRET=1 it takes CPU tensors, which is how it is tested without a GPU."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.move import Move

CHUNK = 2048  # elements for each program
AVAILABLE = importlib.util.find_spec("triton") is not None


def accepts(block: Block, move: Move | None) -> bool:
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    suited = block.suits_kernels() and block.weights[0].device.type == device
    return AVAILABLE and suited and (move is None or (move.options.is_adam and bool(block.exp_avgs)))


@functools.lru_cache(maxsize=16)
def _chunks(sizes: tuple[int, ...], chunk: int, device: torch.device) -> Tensor:
    starts = [torch.arange(0, size, chunk) for size in sizes]
    return torch.cat([torch.stack([torch.full_like(s, row), s], 1) for row, s in enumerate(starts)]).to(device)


def sent(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from any other makes the host wait for the device."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def _launch(name: str, block: Block, table: list[int], chunks: Tensor, *arguments: Any) -> None:
    from hf_emonavi.optim import _triton

    rows, like = len(block.weights), block.weights[0]
    aligned = not any(size % 8 for size in table[:rows]) and not any(address % 16 for address in table[rows:])
    kinds = {"NARROW": rounding.is_narrow(like), "AVERAGED": any(table[-rows:]), "ALIGNED": aligned, "CHUNK": CHUNK}
    if len(chunks):
        with torch.cuda.device_of(like):
            kernel = getattr(_triton, name)[(len(chunks),)]
            kernel(sent(table, torch.int64, like.device), rows, chunks, *arguments, **kinds)


def sums(block: Block) -> Tensor:
    """`measure`, left on the device."""
    table = block.to_measure()
    chunks = _chunks(tuple(table[: len(block.weights)]), CHUNK, block.weights[0].device)
    parts = torch.empty((3, len(chunks)), dtype=torch.float32, device=chunks.device)
    _launch("measure", block, table, chunks, parts)
    return parts.sum(1, dtype=torch.float64)


def measure(block: Block) -> tuple[float, float, float]:
    l1, squares, slope = sums(block).tolist()
    return l1, squares, slope


def update(block: Block, move: Move) -> Tensor:
    """Returns the slope."""
    table, device, count = block.to_update(), block.weights[0].device, block.count_step()
    chunks = _chunks(tuple(table[: len(block.weights)]), CHUNK, device)
    moves = sent(move.for_kernels(count), torch.float32, device)
    slopes = moves.new_zeros(len(chunks))
    _launch("update", block, table, chunks, slopes, moves, *rounding.phases(move.step))
    torch.autograd.graph.increment_version(block.weights)
    return slopes.sum(dtype=torch.float64)
