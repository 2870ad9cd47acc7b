"""The CPU kernel, which is compiled when the package is installed, if there is a compiler."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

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
    weight = block.weights[0]
    alike = weight.dtype in (torch.float32, torch.bfloat16) and block.grads[0].dtype == weight.dtype
    return AVAILABLE and block.dense and weight.is_cpu and alike


def _table(block: Block, moments: bool) -> bytes:
    sizes = [weight.nbytes for weight in block.weights]
    table = list(map(Tensor.numel, block.weights))
    for column in (block.weights, block.grads, block.exp_avgs * moments, block.exp_avg_sqs * moments, block.averages):
        if column and [tensor.nbytes for tensor in column] != sizes:  # the kernel would read past their ends
            raise ValueError("A parameter no longer has the size of its gradient and optimizer state.")
        table += map(Tensor.data_ptr, column) if column else [0] * len(sizes)
    return struct.pack(f"{len(table)}q", *table)


def measure(block: Block) -> tuple[float, float, float]:
    return _native.measure(_table(block, False), rounding.is_narrow(block.weights[0]), torch.get_num_threads())


def update(block: Block, move: Move) -> None:
    (beta1, beta2), (lr, eps) = move.betas, move.folded()
    keep = 1 - move.rate * move.weight_decay
    scalars = struct.pack(
        "9f", 1 / move.divisor, beta1, 1 - beta1, beta2, 1 - beta2, eps, keep, lr, move.average_weight
    )
    phases = struct.pack("4i", *rounding.phases(move.step))
    _native.update(_table(block, True), rounding.is_narrow(block.weights[0]), torch.get_num_threads(), scalars, phases)
    torch.autograd.graph.increment_version(block.weights)
