"""The default path: the reference's two functions on torch's fused and foreach operations.

Both take contiguous slots of one device and dtype, and work through them in batches of bounded size. That keeps a
batch in the CPU's cache from one operation to the next, and every temporary tensor small.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from hf_emonavi.optim.reference import Move
from hf_emonavi.optim.slots import Slot

DEVICES = ("cpu", "cuda")
BATCH_SIZE = {"cpu": 2**18, "cuda": 2**26}  # in elements


def _batches(slots: Sequence[Slot]) -> Iterator[tuple[Any, ...]]:
    """Each batch has, for each field of Slot, a tuple of tensors (or of None)."""
    limit = BATCH_SIZE[slots[0].weight.device.type]
    waiting: list[Slot] = []
    filled = 0
    for slot in slots:
        size = slot.weight.numel()
        if size > limit:
            pieces = [[None] * math.ceil(size / limit) if t is None else t.view(-1).split(limit) for t in slot]
            yield from (tuple((tensor,) for tensor in piece) for piece in zip(*pieces, strict=True))
            continue
        if filled + size > limit:
            yield tuple(zip(*waiting, strict=True))
            waiting, filled = [], 0
        waiting.append(slot)
        filled += size
    if waiting:
        yield tuple(zip(*waiting, strict=True))


def measure(slots: Sequence[Slot]) -> Tensor:
    """‖g‖₁, ‖g‖₂² and ⟨g, w − w̄⟩, in rows that are still to be added up."""
    sums = []
    zero = slots[0].weight.new_zeros(())
    for weights, grads, _, _, averages, _ in _batches(slots):
        g = _flatten_dense_tensors(grads).to(zero.dtype)
        l1 = g.abs().sum() if g.is_cpu else torch.linalg.vector_norm(g, 1)  # the norm is not vectorised on CPU
        slope = (
            zero if averages[0] is None else g.dot(_flatten_dense_tensors(weights) - _flatten_dense_tensors(averages))
        )
        sums += [l1, g.dot(g), slope]
    return torch.stack(sums).view(-1, 3)


def update(slots: Sequence[Slot], move: Move) -> None:
    # The kernel corrects the moments' bias from a step count in a tensor, and lets its rate scale the decay. We give
    # it a count so high that it corrects nothing, and fold our corrections and the gain into its other arguments.
    root = math.sqrt(move.corrections[1])
    lr = move.rate * move.gain * root / move.corrections[0]
    decay = move.rate * move.weight_decay
    like = slots[0].weight
    never = torch.full((), 1e30, dtype=torch.float32, device=like.device)
    # The kernel's divisor is a float32, which would cost float64 weights their precision.
    divide_first = move.divisor != 1 and like.dtype == torch.float64
    divisor = None if move.divisor == 1 or divide_first else torch.full_like(never, move.divisor)
    for weights, grads, exp_avgs, exp_avg_sqs, averages, narrows in _batches(slots):
        if grads[0].dtype != like.dtype:
            grads = [grad.to(like.dtype) for grad in grads]
        if divide_first:
            torch._foreach_div_(grads, move.divisor)
        if decay and not lr:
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
            eps=move.eps * root,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )
        if averages[0] is not None:
            torch._foreach_lerp_(averages, weights, move.average_weight)
        if narrows[0] is not None:
            torch._foreach_copy_(narrows, weights)
