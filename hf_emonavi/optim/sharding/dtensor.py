"""Tensors that FSDP2 has cut into shards."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded. Call it with gradients disabled."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. For a sharded tensor, every process must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_count(param: Tensor) -> int:
    """Into how many distinct parts the processes have cut `param`."""
    if not isinstance(param, DTensor):
        return 1
    mesh = param.device_mesh
    return math.prod(mesh.size(axis) for axis, how in enumerate(param.placements) if not how.is_replicate())


def _when_stacked(like: DTensor) -> list[Placement]:
    return [Shard(how.dim + 1) if isinstance(how, Shard) else how for how in like.placements]


def whole_stack(shards: list[Tensor], like: DTensor) -> Tensor:
    """The whole of matrices that are each sharded as `like` is, by one collective."""
    shape, stride = torch.Size((len(shards), *like.shape)), (like.numel(), like.shape[1], 1)
    stack = DTensor.from_local(torch.stack(shards), like.device_mesh, _when_stacked(like), shape=shape, stride=stride)
    return stack.full_tensor().to(like.device)


def own_share(stack: Tensor, like: DTensor) -> Tensor:
    """The inverse of `whole_stack`, with no collective."""
    copies = DTensor.from_local(stack, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
    return copies.redistribute(placements=_when_stacked(like)).to_local().to(like.device).contiguous()
