"""One parameter's tensors on this process, and the state that is kept for it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.options import Options

State = dict[str, Any]


class Slot(NamedTuple):
    weight: Tensor  # what the step moves: the parameter, or its float32 master
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    average: Tensor | None
    narrow: Tensor | None  # the parameter, if it has 16 bits


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that FSDP2 may have sharded. Call it with gradients disabled."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _wide_copy(param: Tensor) -> Tensor:
    dtype = torch.promote_types(param.dtype, torch.float32)
    return param.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def prepare(param: Tensor, state: State, options: Options) -> None:
    """Create whatever `state` lacks. Its keys never change afterwards, as sharded checkpoints require."""
    if not state:
        if not param.is_floating_point():
            raise TypeError(f"EmoNAVI trains real floating-point weights, not {param.dtype}.")
        if getattr(param, "_fsdp_flattened", False) or type(param).__name__ == "FlatParameter":
            raise ValueError("EmoNAVI does not support FSDP1. Use FSDP2 (torch.distributed.fsdp.fully_shard).")
        state.update(step=0, exp_avg=_wide_copy(param).zero_(), exp_avg_sq=_wide_copy(param).zero_())
    if param.dtype.itemsize < 4 and "master" not in state:
        state["master"] = _wide_copy(param)
    if options.average and "average" not in state:
        state["average"] = _wide_copy(param)
    if options.use_shadow and "shadow" not in state:
        state.update(shadow=_wide_copy(param), shadow_generation=-1)


def restore(param: Tensor, saved: State, averaged: bool) -> State:
    """Saved state, on the parameter's device and fit for its dtype, which may not be the one it was saved with."""
    if saved["exp_avg"].shape != param.shape:
        raise ValueError(
            f"This optimizer state is for another model: it has a tensor of shape {tuple(saved['exp_avg'].shape)} "
            f"for a parameter of shape {tuple(param.shape)}."
        )
    dtype = torch.promote_types(param.dtype, torch.float32)
    state = {
        key: value.to(param.device, dtype).contiguous() if isinstance(value, Tensor) else value
        for key, value in saved.items()
    }
    if "master" in state and param.dtype == dtype:
        master = state.pop("master")
        if averaged:
            state["average"] = master
    elif "master" not in state and param.dtype != dtype and averaged:
        state.update(master=state["average"], average=_wide_copy(param))
    return state


def slot(param: Tensor, grad: Tensor, state: State) -> Slot:
    if grad.is_sparse:
        raise TypeError("EmoNAVI does not support sparse gradients. Build the embedding with sparse=False.")
    master = state.get("master")
    weight, narrow = (param, None) if master is None else (master, param)
    tensors = Slot(weight, grad, state["exp_avg"], state["exp_avg_sq"], state.get("average"), narrow)
    if isinstance(param, DTensor):
        return Slot._make(None if tensor is None else local(tensor) for tensor in tensors)
    return tensors


def follow_edits(master: Tensor, narrow: Tensor) -> None:
    """Where other code has written to a 16-bit parameter, its value replaces the master's."""
    torch.where(master.to(narrow.dtype) == narrow, master, narrow, out=master)


def show(param: Tensor, state: State, averaged: bool) -> None:
    """Put the averaged weights into a parameter that holds the live ones, or the reverse.

    A 16-bit parameter is only a rounded view of either. Any other trades places with `state["average"]`, which then
    holds the live weights.
    """
    if "average" not in state:
        return
    weight, other = local(param), local(state["average"])
    if "master" in state:
        if averaged:
            follow_edits(local(state["master"]), weight)
        weight.copy_(other if averaged else local(state["master"]))
    else:
        held = weight.clone()
        weight.copy_(other)
        other.copy_(held)
