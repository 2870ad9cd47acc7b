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
from hf_emonavi.optim.move import Move

BATCH_SIZE = {"cpu": 2**18, "cuda": 2**24}  # in elements

Columns = Sequence[Sequence[Tensor]]


def accepts(block: Block, move: Move | None) -> bool:
    return block.dense and block.weights[0].device.type in BATCH_SIZE and (move is None or move.options.is_adam)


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


def _scratch(block: Block, rows: int) -> Tensor:
    """Room for `rows` columns of any batch. On a CPU, a new tensor for each would cost more than the arithmetic."""
    like = block.weights[0]
    size = min(BATCH_SIZE[like.device.type], sum(map(Tensor.numel, block.weights)))
    return like.new_empty((rows, size), dtype=torch.promote_types(like.dtype, torch.float32))


def _flat(tensors: Sequence[Tensor], room: Tensor) -> Tensor:
    """The tensors end to end in the dtype of `room`, which holds the result if that takes a copy."""
    if len(tensors) == 1 and tensors[0].dtype == room.dtype:
        return tensors[0].view(-1)
    flat = _flatten_dense_tensors(tensors)
    return flat if flat.dtype == room.dtype else room[: flat.numel()].copy_(flat)


def measure(block: Block) -> tuple[float, float, float]:
    sums, rooms = [], _scratch(block, 3).unbind()
    for _, columns in _batches([block.grads, *([block.weights, block.averages] if block.averages else [])]):
        g, *weights = map(_flat, columns, rooms)
        room = rooms[2][: g.numel()]
        slope = g.dot(torch.sub(weights[0], weights[1], out=room)) if weights else g.new_zeros(())
        # The norm is not vectorised on a CPU.
        sums += [torch.abs(g, out=room).sum() if g.is_cpu else torch.linalg.vector_norm(g, 1), g.dot(g), slope]
    l1, squares, slope = torch.stack(sums).view(-1, 3).cpu().double().sum(0).tolist()
    return l1, squares, slope


def update(block: Block, move: Move) -> None:
    like, count = block.weights[0], block.count_step()
    # The kernel corrects the moments' bias from a step count. With one this high it corrects nothing, and leaves that
    # to `Move.folded`.
    never = torch.full((), 1e30, dtype=torch.float32, device=like.device)
    divisor = None if move.divisor == 1 else torch.full_like(never, move.divisor)
    rooms = _scratch(block, 5).unbind() if rounding.is_narrow(like) else ()
    # With β₁ = 0 the first moment is the gradient itself.
    for start, columns in _batches([column or block.grads for column in block.columns()[: 5 if block.averages else 4]]):
        if not rooms:
            _step(columns, move, count, never, divisor)
            continue
        widened = [[flat] for flat in map(_flat, columns, rooms)]
        _step(widened, move, count, never, divisor)
        every = rounding.hashes(start, max(map(Tensor.numel, columns[0])), like.device)
        hashed = torch.cat([every[: tensor.numel()] for tensor in columns[0]])
        for index, phase in zip((0, *range(2, len(columns))), rounding.phases(move.step), strict=False):
            if index == 2 and not block.exp_avgs:
                continue
            targets = list(columns[index])
            values = rounding.rounded(widened[index][0], targets[0].dtype, hashed, phase)
            torch._foreach_copy_(targets, _unflatten_dense_tensors(values, targets))


def _step(columns: Columns, move: Move, count: int, never: Tensor, divisor: Tensor | None) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, *averages = map(list, columns)
    (lr, eps), decay, dtype = move.folded(count), move.rate * move.weight_decay, weights[0].dtype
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
        beta1=move.plan.betas[0],
        beta2=move.plan.betas[1],
        weight_decay=decay / lr if lr else 0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )
    if averages:
        torch._foreach_lerp_(averages[0], weights, move.average_weight)
