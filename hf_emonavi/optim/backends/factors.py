"""The matrix direction for a block of LoRA's factors. The direction is then applied by any backend."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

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


def with_directions(block: Block, move: Move) -> Iterator[Block]:
    """The block in batches, each with its `directions`. Their momentum and column sizes have been advanced."""
    device, dtype = block.weights[0].device, block.weights[0].dtype
    for kinds in _batches(block, CPU_BATCH if device.type == "cpu" else DEVICE_BATCH):
        batch = block.only([row for rows in kinds.values() for row in rows])
        likes: list[Any] = [block.params[rows[0]] for rows in kinds.values()]
        grads = batch.grads
        if isinstance(likes[0], DTensor):  # every process works out the whole direction, and applies its share
            shards = ([block.grads[row] for row in rows] for rows in kinds.values())
            grads = list(map(dtensor.whole_stack, shards, likes))
        kept = {key: batch.column(key) for key in ("exp_avg", "column_sq")}
        g, momentum, column_sq = _joined(grads).div_(move.divisor), *map(_joined, kept.values())
        taken: float | Tensor = 1.0
        if (
            isinstance(move.divisor, Tensor) and move.divisor.device.type != "cpu"
        ):  # the device may have vetoed this step
            g, taken = g.nan_to_num_(0.0), (move.divisor < math.inf).to(g.dtype)
        counts = {kind: len(rows) for kind, rows in kinds.items()}
        with (
            torch.autocast(device.type, enabled=False)
            if torch._C._is_any_autocast_enabled()
            else contextlib.nullcontext()
        ):
            stacks = matrix.direction(g, momentum, column_sq, counts, move.eps, taken)
        for (key, targets), flat in zip(kept.items(), (momentum, column_sq), strict=True):
            if rounding.is_narrow(targets[0]):
                dither, first = rounding.Dither(move.step, device), 0
                for (shape, _), count in counts.items():
                    values, flat = flat.tensor_split([count * shape.numel()])
                    dither.write(targets[first : first + count], values, key)
                    first += count
            elif move.options.path == "reference":  # a foreach copy would lose a tangent
                for target, values in zip(targets, _unflatten_dense_tensors(flat, targets), strict=True):
                    target.copy_(values)
            else:
                torch._foreach_copy_(targets, _unflatten_dense_tensors(flat, targets))
        del g, momentum
        for stack, like in zip(stacks, likes, strict=True):
            batch.directions += (
                (dtensor.own_share(stack, like) if isinstance(like, DTensor) else stack).to(dtype).unbind()
            )
        yield batch
        del stacks, stack, batch.directions[:]
