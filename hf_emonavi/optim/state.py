"""The state that is kept for one parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_emonavi.control.members import MEMBERS, refusal_of_shards
from hf_emonavi.control.options import Options
from hf_emonavi.optim import directions
from hf_emonavi.optim.directions import Matrix
from hf_emonavi.optim.groups import Group, wants_matrix_direction
from hf_emonavi.optim.sharding.dtensor import local, whole

State = dict[str, Any]

COPIES = ("average", "shadow")  # of the weights
MOMENTA = ("exp_avg", "fact_exp_avg", "momentum")
SUMMARIES = ("row", "column", "column_sq")  # with one number for each row or column
SWAP_SIZE = 2**22  # elements


def buffers(group: Group, is_factor: bool, options: Options) -> list[str]:
    """Those that a tensor has from the start. If it can be sharded it never gets others, as its checkpoints require."""
    keys: tuple[str, ...] = Matrix.buffers if is_factor else ()
    if MEMBERS[options.member].elementwise and not is_factor:
        keys = directions.of_member(options, group["betas"], group["eps"], 0.0, matrix=False).buffers
    return [*keys, *_copies(options)]


def _copies(options: Options) -> list[str]:
    return [key for key, kept in zip(COPIES, (options.average, options.use_shadow), strict=True) if kept]


def state_bytes(options: Options, lora: bool, element: int) -> float:
    """The most bytes of state for each trained weight of `element` bytes, without its gradient.

    The weights are taken to be matrices, or with `lora` an adapter's factors. Buffers with one number for each row or
    column are left out: they add 4 bytes over the length of a matrix's side, or over the adapter's rank.
    """
    keys = set(Matrix.buffers)
    if not (lora and wants_matrix_direction({"automatic": options.lr is None}, options)):
        taken = (directions.of_member(options, options.betas, options.eps, tenth / 10, True) for tenth in range(11))
        keys = {key for direction in taken for key in direction.buffers}  # at any |σ|
    return float(element * (len(keys.difference(SUMMARIES)) + len(_copies(options))))


def _form(param: Tensor, key: str, rank_axis: int | None) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a buffer."""
    if key in SUMMARIES:
        reduced = {"row": range(1, param.ndim), "column": [0], "column_sq": [rank_axis]}[key]
        shape = tuple(1 if axis in reduced else length for axis, length in enumerate(param.shape))
        return shape, torch.promote_types(param.dtype, torch.float32)
    # Otherwise the parameter's, but the square of a gradient is out of float16's range.
    return tuple(param.shape), torch.bfloat16 if param.dtype == torch.float16 and key not in COPIES else param.dtype


def create(param: Tensor, key: str, rank_axis: int | None = None) -> Tensor:
    """A new buffer, which starts as the weights or as 0."""
    shape, dtype = _form(param, key, rank_axis)
    if key in COPIES:
        return param.detach().clone(memory_format=torch.contiguous_format)
    if rank_axis is None and shape == param.shape:  # sharded as the parameter is
        return torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
    return torch.zeros(shape, dtype=dtype, device=param.device)


def moments(state: State) -> State:
    """What a tensor takes along to a new stage: all but the copies of its weights."""
    return {key: value for key, value in state.items() if not key.startswith(COPIES)}


def prepare(param: Tensor, state: State, group: Group, rank_axis: int | None, options: Options) -> None:
    """Create whatever `state` lacks, and fit the rest to a parameter that has changed its device or dtype."""
    if param.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"EmoNAVI trains real weights of 16, 32 or 64 bits, not {param.dtype}.")
    if getattr(param, "_fsdp_flattened", False) or type(param).__name__ == "FlatParameter":
        raise ValueError("EmoNAVI does not support FSDP1. Use FSDP2 (torch.distributed.fsdp.fully_shard).")
    if isinstance(param, DTensor) and not MEMBERS[options.member].elementwise:
        raise ValueError(refusal_of_shards(options.member))
    is_factor = rank_axis is not None
    if ("exp_avg_sq" if is_factor else "column_sq") in state:  # these moments are another direction's
        for key in moments(state):
            del state[key]
    for key, value in state.items():
        if isinstance(value, Tensor):
            shape, dtype = _form(param, key, rank_axis)
            if value.shape != shape:
                raise ValueError(
                    f"This optimizer state is for another model: it has {key} of shape {tuple(value.shape)} "
                    f"for a parameter of shape {tuple(param.shape)}."
                )
            state[key] = (
                (whole(value) if is_factor and key in Matrix.buffers else value).to(param.device, dtype).contiguous()
            )
    state.setdefault("step", 0)
    for key in buffers(group, is_factor, options):
        if key not in state:
            state[key] = create(param, key, rank_axis)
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
