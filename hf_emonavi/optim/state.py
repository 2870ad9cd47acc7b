"""The state that is kept for one parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.options import Options

State = dict[str, Any]

MOMENTS = ("exp_avg", "exp_avg_sq")
SWAP_SIZE = 2**22  # elements


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that FSDP2 may have sharded. Call it with gradients disabled."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _fitted(param: Tensor, key: str, value: Tensor, copy: bool) -> Tensor:
    # State has its parameter's dtype, but the square of a gradient is out of float16's range.
    dtype = torch.bfloat16 if param.dtype == torch.float16 and key in MOMENTS else param.dtype
    return value.detach().to(param.device, dtype, copy=copy).contiguous()


def prepare(param: Tensor, state: State, options: Options) -> None:
    """Create whatever `state` lacks, and fit the rest to a parameter that has changed its device or dtype.

    The keys never change after the first call, as sharded checkpoints require.
    """
    if param.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"EmoNAVI trains real weights of 16, 32 or 64 bits, not {param.dtype}.")
    if getattr(param, "_fsdp_flattened", False) or type(param).__name__ == "FlatParameter":
        raise ValueError("EmoNAVI does not support FSDP1. Use FSDP2 (torch.distributed.fsdp.fully_shard).")
    for key, value in state.items():
        if isinstance(value, Tensor):
            if value.shape != param.shape:
                raise ValueError(
                    f"This optimizer state is for another model: it has a tensor of shape {tuple(value.shape)} "
                    f"for a parameter of shape {tuple(param.shape)}."
                )
            state[key] = _fitted(param, key, value, copy=False)
    if not state:
        state.update({key: _fitted(param, key, param, copy=True).zero_() for key in MOMENTS}, step=0)
    if options.average and "average" not in state:
        state["average"] = _fitted(param, "average", param, copy=True)
    if options.use_shadow and "shadow" not in state:
        state.update(shadow=_fitted(param, "shadow", param, copy=True), shadow_generation=-1)


def swap_average(param: Tensor, state: State) -> None:
    """The parameter and its average trade places, so `state["average"]` holds the live weights until the next swap."""
    if "average" in state:
        # In pieces, since under ZeRO one tensor is this process's whole share of the model.
        pieces = 1 + local(param).numel() // SWAP_SIZE
        for weight, other in zip(
            *(torch.atleast_1d(local(t)).chunk(pieces) for t in (param, state["average"])), strict=True
        ):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)
