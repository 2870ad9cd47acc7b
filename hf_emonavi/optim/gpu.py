"""The path on Triton kernels. With TRITON_INTERPRET=1 it takes CPU tensors, which is how it is tested without a GPU."""

from __future__ import annotations

import functools
import importlib.util
import os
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
    return AVAILABLE and suited and (move is None or move.is_adam)


@functools.lru_cache(maxsize=16)
def _chunks(sizes: tuple[int, ...], chunk: int, device: torch.device) -> Tensor:
    starts = [torch.arange(0, size, chunk) for size in sizes]
    return torch.cat([torch.stack([torch.full_like(s, row), s], 1) for row, s in enumerate(starts)]).to(device)


def _launch(name: str, block: Block, table: list[int], chunks: Tensor, *arguments: Any) -> None:
    from hf_emonavi.optim import _triton

    rows, like = len(block.weights), block.weights[0]
    aligned = not any(size % 8 for size in table[:rows]) and not any(address % 16 for address in table[rows:])
    on_device = torch.tensor(table, pin_memory=like.is_cuda).to(like.device, non_blocking=True)
    kinds = {"NARROW": rounding.is_narrow(like), "AVERAGED": bool(block.averages), "ALIGNED": aligned, "CHUNK": CHUNK}
    if len(chunks):
        with torch.cuda.device_of(like):
            getattr(_triton, name)[(len(chunks),)](on_device, rows, chunks, *arguments, **kinds)


def measure(block: Block) -> tuple[float, float, float]:
    table = block.addresses(moments=False)
    chunks = _chunks(tuple(table[: len(block.weights)]), CHUNK, block.weights[0].device)
    sums = torch.empty((3, len(chunks)), dtype=torch.float32, device=chunks.device)
    _launch("measure", block, table, chunks, sums)
    l1, squares, slope = sums.sum(1, dtype=torch.float64).tolist()
    return l1, squares, slope


def update(block: Block, move: Move) -> None:
    table = block.addresses(moments=True)
    chunks = _chunks(tuple(table[: len(block.weights)]), CHUNK, block.weights[0].device)
    _launch("update", block, table, chunks, *move.for_kernels(block.count_step()), *rounding.phases(move.step))
    torch.autograd.graph.increment_version(block.weights)
