"""The Triton kernels, the default on CUDA once they have agreed with the reference on the device at hand."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.optim import rounding
from hf_emonavi.optim.backends import reference
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.groups import Part
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.sharding import engine

PATH = "triton"
DEVICES = {"cuda"}
CHUNK = 2048  # elements for each program

logger = logging.getLogger("hf_emonavi")
_trusted: dict[torch.device, bool] = {}


def accepts(block: Block) -> bool:
    device = block.weights[0].device
    return device.type in DEVICES and block.suits_kernels() and _works(device)


def _sent(values: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from any other makes the host wait for the device."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


@functools.lru_cache(maxsize=128)
def _chunks(sizes: tuple[int, ...], chunk: int, device: torch.device) -> Tensor:
    """For each program, its tensor's row and the number of its chunk in that tensor."""
    counts = torch.tensor([-(-size // chunk) for size in sizes], device="cpu")
    rows = torch.repeat_interleave(counts)
    numbers = torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts)[rows]
    return _sent(torch.stack([rows, numbers], 1).int(), device)


def _kernel(name: str) -> Any:
    from hf_emonavi.optim.backends import _triton

    return getattr(_triton, name)


def _launch(name: str, block: Block, columns: Sequence[list[Tensor]], results: int, *arguments: Any) -> Tensor:
    """The sums of the programs' results. Tensors that cannot be read in whole vectors get a launch of their own."""
    like, rows = block.weights[0], len(block.weights)
    table = torch.tensor(block.table(*columns), device="cpu").view(-1, rows)
    even = (table[0] % 8 == 0) & (table[1:] % 16 == 0).all(0)
    sent, sums = _sent(table, like.device), []
    for aligned in (True, False):
        if any(sizes := (table[0] * (even == aligned)).tolist()):
            chunks = _chunks(tuple(sizes), CHUNK, like.device)
            parts = torch.empty((results, len(chunks)), dtype=torch.float32, device=like.device)
            kinds = {"NARROW": rounding.is_narrow(like), "ALIGNED": aligned, "CHUNK": CHUNK}
            with torch.cuda.device_of(like):
                _kernel(name)[(len(chunks),)](sent, rows, chunks, parts, *arguments, **kinds)
            sums.append(parts.sum(1, dtype=torch.float64))
    return functools.reduce(torch.add, sums) if sums else like.new_zeros(results, dtype=torch.float64)


def measure(block: Block) -> Tensor:
    return _launch("measure", block, (), 2)


def update(block: Block, move: Move) -> Tensor:
    divisor = move.divisor
    if not isinstance(divisor, Tensor):
        divisor = block.weights[0].new_full((), divisor, dtype=torch.float64)
    scalars = (divisor, *move.for_kernels(), *rounding.phases(move.step))
    slope = _launch("update", block, block.kernel_columns(move.buffers), 1, *scalars)
    torch.autograd.graph.increment_version(block.weights)
    return slope[0]


def _works(device: torch.device) -> bool:
    if device not in _trusted:
        try:
            with torch.no_grad():
                _check(device)
            _trusted[device] = True
        except Exception as error:  # whatever a compiler or a driver may raise
            _give_up(device, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    return _trusted[device]


def _give_up(device: torch.device, reason: str) -> None:
    _trusted[device] = False
    logger.warning(
        "EmoNAVI takes the fused path, since its Triton kernels failed their check on %s (%s).", device, reason
    )


def agree(devices: Iterable[torch.device]) -> None:
    """Every process calls this. Backends differ in the last bits, so replicas must all use one."""
    if ours := [device for device in devices if device.type in DEVICES]:
        failures = torch.full((1,), float(not all(map(_works, ours))), device=ours[0])
        engine.average_over_processes(failures)
        for device in filter(_works, ours) if failures.item() else ():
            _give_up(device, "not here, but on another process or device")


def _sample(dtype: torch.dtype, keys: Sequence[str], device: torch.device | str) -> Block:
    """With more than a chunk, an odd size, and an address that is not aligned."""
    random = torch.Generator().manual_seed(0)

    def column() -> list[Tensor]:
        made = [torch.rand(size, generator=random, device="cpu") + 0.25 for size in (CHUNK + 8, 37, 65)]
        *aligned, shifted = (tensor.to(device, dtype) for tensor in made)
        return [*aligned, shifted[1:]]

    group = {"automatic": False, "lr": 0.1, "betas": (0.5 * ("exp_avg" in keys), 0.75), "eps": 0.1, "weight_decay": 1.0}
    held = {key: column() for key in keys}
    states = [{key: held[key][row] for key in keys} for row in range(3)]
    return Block(Part(group, []), states=states, weights=column(), grads=[0.75 - x for x in column()])


def _check(device: torch.device) -> None:
    """Raises unless each kernel compiles, and does on this device what the reference does on the CPU."""
    layouts = (("exp_avg", "exp_avg_sq", "average"), ("exp_avg_sq",))
    for dtype, keys in itertools.product((torch.float32, torch.bfloat16), layouts):
        ours, expected = _sample(dtype, keys, device), _sample(dtype, keys, "cpu")
        move = Move.of(ours, Control(steps=3), 2.0, Options("sens", filter_threshold=0.4))
        move = replace(move, average_weight=0.25, momentum=0.125 * ("average" in keys))
        update(ours, replace(move, divisor=torch.full((), math.inf, dtype=torch.float64, device=device)))  # a veto
        sums = [measure(ours), update(ours, move)], [reference.measure(expected), reference.update(expected, move)]
        torch.testing.assert_close(*sums, rtol=1e-4, atol=1e-3, check_device=False)
        close = 1e-2 if dtype == torch.bfloat16 else 1e-5  # a last bit can tip a rounding
        torch.testing.assert_close(
            ours.columns(keys), expected.columns(keys), rtol=close, atol=1e-6, check_device=False
        )
