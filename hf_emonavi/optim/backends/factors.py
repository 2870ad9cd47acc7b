"""The matrix direction for a block of LoRA's factors. The direction is then applied by any backend."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.distributed.tensor import DTensor

from hf_emonavi.optim import matrix, rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.matrix import Kind
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.sharding import dtensor

CPU_BATCH, DEVICE_BATCH = 2**21, 3 * 2**24  # elements; the temporaries are three times that


def _batches(block: Block, limit: int) -> Iterator[dict[Kind, list[int]]]:
    """The rows of factors of one rank, by their kind."""
    alike: dict[Kind, list[int]] = {}
    for row, (param, state) in enumerate(zip(block.params, block.states, strict=True)):
        rank_axis = 0 if state["column_sq"].shape == (1, param.shape[1]) else 1
        alike.setdefault((param.shape, rank_axis), []).append(row)
    for rank in sorted({shape[axis] for shape, axis in alike}):
        batch: dict[Kind, list[int]] = {}
        filled = 0
        for (shape, axis), rows in alike.items():
            for row in rows if shape[axis] == rank else ():
                if batch and filled + shape.numel() > limit:
                    yield batch
                    batch, filled = {}, 0
                batch.setdefault((shape, axis), []).append(row)
                filled += shape.numel()
        yield batch


def _joined(tensors: list[Tensor]) -> Tensor:
    """A copy of the tensors, end to end."""
    return rounding.wide(_flatten_dense_tensors(tensors) if len(tensors) > 1 else tensors[0].flatten().clone())


def _whole_gradients(batch: Block, counts: dict[Kind, int]) -> Tensor:
    """End to end. Each process puts its shards among zeros, so one sum gathers factors of all shapes, even or not."""
    if not isinstance(like := batch.params[0], DTensor):
        return _joined(batch.grads)
    flat = batch.grads[0].new_zeros(sum(count * shape.numel() for (shape, _), count in counts.items()))
    places = [place for stack in matrix.as_stacks(flat, counts) for place in dtensor.own_share(stack, like).unbind()]
    if grads := [grad for grad in batch.grads if grad.numel()]:
        torch._foreach_copy_([place for place in places if place.numel()], grads)
    return rounding.wide(dtensor.summed(flat, like))


def _store(targets: list[Tensor], flat: Tensor, counts: dict[Kind, int], key: str, move: Move) -> None:
    if rounding.is_narrow(targets[0]):
        dither, rest = rounding.Dither(move.step, flat.device), iter(targets)
        for stack in matrix.as_stacks(flat, counts):
            dither.write(list(itertools.islice(rest, len(stack))), stack, key)
    elif move.direction.options.path == "reference":  # a foreach copy would lose a tangent
        for target, values in zip(targets, _unflatten_dense_tensors(flat, targets), strict=True):
            target.copy_(values)
    else:
        torch._foreach_copy_(targets, _unflatten_dense_tensors(flat, targets))


def _directions(batch: Block, counts: dict[Kind, int], move: Move) -> list[Tensor]:
    """Under FSDP2 every process works out the whole of each, and takes its share."""
    kept = {key: batch.column(key) for key in move.direction.buffers}
    g, momentum, column_sq = _whole_gradients(batch, counts).div_(move.divisor), *map(_joined, kept.values())
    g, taken = (g, 1.0) if move.taken is None else (g.nan_to_num_(0.0), move.taken.to(g.dtype))
    with torch.autocast(g.device.type, enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext():
        stacks = matrix.direction(g, momentum, column_sq, counts, move.direction.eps, taken)
    for (key, targets), flat in zip(kept.items(), (momentum, column_sq), strict=True):
        _store(targets, flat, counts, key, move)
    shares = (dtensor.own_share(stack, batch.params[0]).to(batch.weights[0].dtype) for stack in stacks)
    return [direction.contiguous() for share in shares for direction in share.unbind()]


def with_directions(block: Block, move: Move) -> Iterator[Block]:
    """The block in batches, each with its `directions`. Their momentum and column sizes have been advanced."""
    for kinds in _batches(block, CPU_BATCH if block.weights[0].is_cpu else DEVICE_BATCH):
        batch = block.only([row for rows in kinds.values() for row in rows])
        batch.directions = _directions(batch, {kind: len(rows) for kind, rows in kinds.items()}, move)
        yield batch
        batch.directions = []  # before the next batch needs the room
