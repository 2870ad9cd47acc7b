"""Tensors that FSDP2 has cut into shards."""

from __future__ import annotations

import math

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial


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


def own_share(stack: Tensor, like: Tensor) -> Tensor:
    """A view of this process's part of a stack of whole tensors, if each were sharded as `like` is."""
    if isinstance(like, DTensor):
        for axis, how in enumerate(like.placements):
            if (dim := getattr(how, "dim", None)) is not None:
                length = -(-stack.shape[1 + dim] // like.device_mesh.size(axis))  # the last shards may be shorter
                first = length * like.device_mesh.get_local_rank(axis)
                stack = stack[(slice(None),) * (1 + dim) + (slice(first, first + length),)]
    return stack


def summed(values: Tensor, like: DTensor) -> Tensor:
    """Over the processes that hold distinct parts of `like`."""
    placements = [how if how.is_replicate() else Partial() for how in like.placements]
    return DTensor.from_local(values, like.device_mesh, placements).full_tensor().to(values.device)
