"""The path on torch's fused and foreach operations.

It works through a block in batches of bounded size. That keeps a batch in the CPU's cache from one operation to the
next, and every temporary tensor small.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from hf_emonavi.optim import rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.reference import Move

BATCH_SIZE = {"cpu": 2**19, "cuda": 2**24}  # in elements

Columns = Sequence[Sequence[Tensor]]


def accepts(block: Block) -> bool:
    return block.dense and block.weights[0].device.type in BATCH_SIZE


def _batches(columns: Columns) -> Iterator[tuple[int, Columns]]:
    """Runs of small tensors, and pieces of large ones with the index that the piece starts at."""
    limit = BATCH_SIZE[columns[0][0].device.type]
    first = filled = 0
    for row, size in enumerate([*map(Tensor.numel, columns[0]), None]):
        if (size is None or filled + size > limit) and first < row:
            yield 0, [column[first:row] for column in columns]
            first, filled = row, 0
        if size is not None and size > limit:
            for number, piece in enumerate(
                zip(*(column[row].view(-1).split(limit) for column in columns), strict=True)
            ):
                yield number * limit, [[tensor] for tensor in piece]
            first = row + 1
        else:
            filled += size or 0


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return rounding.wide(_flatten_dense_tensors(tensors))


def measure(block: Block) -> tuple[float, float, float]:
    sums = []
    for _, (grads, *weights) in _batches([block.grads, *([block.weights, block.averages] if block.averages else [])]):
        g = _flat(grads)
        l1 = g.abs().sum() if g.is_cpu else torch.linalg.vector_norm(g, 1)  # the norm is not vectorised on a CPU
        sums += [l1, g.dot(g), g.dot(_flat(weights[0]) - _flat(weights[1])) if weights else g.new_zeros(())]
    l1, squares, slope = torch.stack(sums).view(-1, 3).cpu().double().sum(0).tolist()
    return l1, squares, slope


def update(block: Block, move: Move) -> None:
    like = block.weights[0]
    # The kernel corrects the moments' bias from a step count. With one this high it corrects nothing, and leaves that
    # to `Move.folded`.
    never = torch.full((), 1e30, dtype=torch.float32, device=like.device)
    divisor = None if move.divisor == 1 else torch.full_like(never, move.divisor)
    for start, columns in _batches(block.columns()):
        if not rounding.is_narrow(like):
            _step(columns, move, never, divisor)
            continue
        widened = [[_flat(column)] for column in columns]
        _step(widened, move, never, divisor)
        every = rounding.hashes(start, max(map(Tensor.numel, columns[0])), like.device)
        hashed = torch.cat([every[: tensor.numel()] for tensor in columns[0]])
        for index, phase in zip((0, *range(2, len(columns))), rounding.phases(move.step), strict=False):
            targets = list(columns[index])
            values = rounding.rounded(widened[index][0], targets[0].dtype, hashed, phase)
            torch._foreach_copy_(targets, _unflatten_dense_tensors(values, targets))


def _step(columns: Columns, move: Move, never: Tensor, divisor: Tensor | None) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, *averages = map(list, columns)
    (lr, eps), decay, dtype = move.folded(), move.rate * move.weight_decay, weights[0].dtype
    if grads[0].dtype != dtype:
        grads = [grad.to(dtype) for grad in grads]
    if divisor is not None and dtype == torch.float64:  # the kernel's divisor has only 32 bits
        torch._foreach_div_(grads, move.divisor)
        divisor = None
    if decay and not lr:  # the kernel's rate scales the decay too, but our gain must not
        torch._foreach_mul_(weights, 1 - decay)
    torch._fused_adamw_(
        weights,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        [never] * len(weights),
        lr=lr,
        beta1=move.betas[0],
        beta2=move.betas[1],
        weight_decay=decay / lr if lr else 0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )
    if averages:
        torch._foreach_lerp_(averages[0], weights, move.average_weight)
