"""The matrix direction, for LoRA's factors: the polar factor of the momentum, between two scalings of its columns.

A factor is taken as rank × width. The method follows Muon (Jordan et al., 2024) and PoLoRA.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_emonavi.optim.rounding import widest

BETA = 0.7  # of the Nesterov momentum
SIZE = 0.5  # the direction's root mean square
COLUMN_RATE = 0.02  # of each column's running mean square
COLUMN_POWER = 0.25
COLUMN_DAMPING = 1e-2  # of the mean column
# Of the Gram matrix's trace. It must exceed the rounding error of a float32 Gram matrix, or the iteration diverges.
POLAR_DAMPING = 1e-5

Kind = tuple[torch.Size, int]  # a factor's shape, and which of its axes is the rank


@functools.cache
def _stretches(damping: float) -> list[float]:
    """Scalings with which Newton-Schulz brings singular values in [√damping, 1] to 1 soonest (Chen and Chow)."""
    found, least = [], math.sqrt(damping)
    while least < 0.99:
        found.append(stretch := math.sqrt(3 / (1 + least + least * least)))
        least = stretch * least * (1.5 - 0.5 * (stretch * least) ** 2)
    return found


@functools.cache
def _identities(rank: int, device: torch.device, *factors: float) -> list[Tensor]:
    # In float64, which no setting of the user's can turn into TF32.
    return [torch.eye(rank, dtype=widest(device), device=device) * factor for factor in factors]


def _inverse_root(gram: Tensor, trace: Tensor) -> Tensor:
    """A multiple of (gram + damping)^(−½) for each of a stack, by products alone, so that no device is waited for."""
    first, *stretches = _stretches(POLAR_DAMPING)
    eye, damping, start = _identities(gram.shape[-1], gram.device, 1, POLAR_DAMPING, 1.5 * first)
    root = torch.addcdiv(damping, gram.to(eye.dtype), trace, value=0.99)
    inverse = turn = torch.add(start, root, alpha=-0.5 * first**3)
    for stretch in stretches:
        root = root @ turn
        turn = torch.baddbmm(eye, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        inverse = turn @ inverse
    return inverse.to(gram.dtype)


def direction(
    g: Tensor, momentum: Tensor, column_sq: Tensor, counts: dict[Kind, int], eps: float, taken: float | Tensor = 1.0
) -> list[Tensor]:
    """The directions of factors of one rank, as a stack for each kind.

    The three vectors hold `counts` factors of each kind, end to end. `momentum` and `column_sq` advance in place,
    unless `taken` is 0, and `g` is spoilt.
    """
    tiny, axes = torch.finfo(g.dtype).tiny, [1 + axis for _, axis in counts]
    stacks, split = as_stacks(g, counts), list(counts.values())

    # Only the ratios among a factor's columns count, so these are sums, and their start from 0 is not corrected.
    norms = [_norms(stack, axis) for stack, axis in zip(stacks, axes, strict=True)]
    ratios = column_sq.lerp_(torch.cat([x.flatten() for x in norms]).square_(), taken * COLUMN_RATE) + tiny
    scales = [x.div_(x.mean((1, 2), keepdim=True)) for x in _views(ratios, [x.shape for x in norms])]
    ratios.add_(COLUMN_DAMPING).pow_(-COLUMN_POWER)

    momentum.lerp_(g, taken * (1 - BETA))
    g.lerp_(momentum, BETA)  # Nesterov's look ahead
    ahead = [stack.mul_(scale) for stack, scale in zip(stacks, scales, strict=True)]
    gram = torch.cat([x @ x.mT if axis == 1 else x.mT @ x for x, axis in zip(ahead, axes, strict=True)])
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1).clamp_min(tiny)
    roots = _inverse_root(gram, trace).split(split)
    polars = [root @ x if axis == 1 else x @ root.mT for x, axis, root in zip(ahead, axes, roots, strict=True)]
    polars = [polar.mul_(scale) for polar, scale in zip(polars, scales, strict=True)]

    # As with Adam, a gradient whose root mean square is below eps makes a shorter step, and one of 0 none.
    lengths = [torch.linalg.vector_norm(polar, dim=(1, 2), keepdim=True) for polar in polars]
    floors = (eps / SIZE * trace.rsqrt()).split(split)
    torch._foreach_mul_(lengths, torch._foreach_add(floors, [shape.numel() ** -0.5 / SIZE for shape, _ in counts]))
    torch._foreach_clamp_min_(lengths, tiny)
    return [polar.div_(length) for polar, length in zip(polars, lengths, strict=True)]


def _norms(stack: Tensor, axis: int) -> Tensor:
    if stack.is_cpu and axis == 1:  # where torch's own takes twenty times as long
        return (stack * stack).sum(axis, keepdim=True).clamp_min_(torch.finfo(stack.dtype).tiny).sqrt_()
    return torch.linalg.vector_norm(stack, dim=axis, keepdim=True)


def as_stacks(flat: Tensor, counts: dict[Kind, int]) -> list[Tensor]:
    return _views(flat, [(count, *shape) for (shape, _), count in counts.items()])


def _views(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    ends = itertools.accumulate(map(math.prod, shapes))
    return [flat[end - math.prod(shape) : end].view(shape) for end, shape in zip(ends, shapes, strict=True)]
