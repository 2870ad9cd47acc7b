"""The state that is kept for one parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.members import MEMBERS, refusal_of_shards
from hf_emonavi.control.options import Options
from hf_emonavi.optim.groups import Group, rank_axis

State = dict[str, Any]

_COPIES = ("average", "shadow")  # of the weights
SWAP_SIZE = 2**22  # elements


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that FSDP2 may have sharded. Call it with gradients disabled."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _form(param: Tensor, key: str, axis: int | None = None) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a buffer."""
    if key == "column_sq":
        shape = tuple(1 if at == axis else length for at, length in enumerate(param.shape))
        return shape, torch.promote_types(param.dtype, torch.float32)
    if key in ("row", "column"):
        shape = (len(param), *[1] * (param.ndim - 1)) if key == "row" else (1, *param.shape[1:])
        return shape, torch.promote_types(param.dtype, torch.float32)
    # Otherwise the parameter's, but the square of a gradient is out of float16's range.
    return tuple(param.shape), torch.bfloat16 if param.dtype == torch.float16 and key not in _COPIES else param.dtype


def buffer(param: Tensor, state: State, key: str, axis: int | None = None) -> Tensor:
    """`state[key]`, which starts as the weights or as 0."""
    if key not in state:
        shape, dtype = _form(param, key, axis)
        like = param.detach() if shape == param.shape else param.new_empty(shape)
        made = like.to(dtype, copy=True, memory_format=torch.contiguous_format).contiguous()
        state[key] = made if key in _COPIES else made.zero_()
    return state[key]


def moments(state: State) -> State:
    """What a tensor takes along to a new stage: all but the copies of its weights."""
    return {key: value for key, value in state.items() if not key.startswith(_COPIES)}


def buffers(group: Group, options: Options) -> list[str]:
    """Those that a tensor of this group has from the start."""
    keys = MEMBERS[options.member].elementwise
    wanted = {key: key != "exp_avg" or group["betas"][0] > 0 for key in keys}
    if rank_axis(group, options) is not None:
        wanted = {"exp_avg": True, "column_sq": True}
    wanted |= {"average": options.average, "shadow": options.use_shadow}
    wanted["max_exp_avg_sq"] = options.amsgrad and "exp_avg_sq" in keys
    return [key for key in wanted if wanted[key]]


def clear_momentum(state: State) -> None:
    for key in state.keys() & {"exp_avg", "fact_exp_avg", "momentum"}:
        state[key].zero_()


def prepare(param: Tensor, state: State, group: Group, options: Options) -> None:
    """Create whatever `state` lacks, and fit the rest to a parameter that has changed its device or dtype.

    For a member that can be sharded the keys never change after the first call, as its checkpoints require.
    """
    if param.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"EmoNAVI trains real weights of 16, 32 or 64 bits, not {param.dtype}.")
    if getattr(param, "_fsdp_flattened", False) or type(param).__name__ == "FlatParameter":
        raise ValueError("EmoNAVI does not support FSDP1. Use FSDP2 (torch.distributed.fsdp.fully_shard).")
    member = MEMBERS[options.member]
    if isinstance(param, DTensor) and not member.elementwise:
        raise ValueError(refusal_of_shards(options.member))
    axis = rank_axis(group, options)
    if ("exp_avg_sq" if axis is not None else "column_sq") in state:  # moments that another direction left
        for key in moments(state):
            del state[key]
    for key, value in state.items():
        if isinstance(value, Tensor):
            shape, dtype = _form(param, key, axis)
            if value.shape != shape:
                raise ValueError(
                    f"This optimizer state is for another model: it has {key} of shape {tuple(value.shape)} "
                    f"for a parameter of shape {tuple(param.shape)}."
                )
            state[key] = value.to(param.device, dtype).contiguous()
    state.setdefault("step", 0)
    for key in buffers(group, options):
        buffer(param, state, key, axis)
    if options.use_shadow:
        state.setdefault("shadow_generation", -1)


def swap(param: Tensor, state: State, key: str) -> None:
    """The parameter and one of its buffers trade places, so `state[key]` holds the weights until the next swap."""
    if key in state:
        # In pieces, since under ZeRO one tensor is this process's whole share of the model.
        pieces = 1 + local(param).numel() // SWAP_SIZE
        for weight, other in zip(*(torch.atleast_1d(local(t)).chunk(pieces) for t in (param, state[key])), strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)
