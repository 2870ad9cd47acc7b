"""The two passes over the weights: measuring a gradient, and applying it. Both choose a path for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from hf_emonavi.control import controller, rate
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums
from hf_emonavi.optim import engine, fused, gpu, native, reference
from hf_emonavi.optim.blocks import Block, Group
from hf_emonavi.optim.rounding import phases, wide, write
from hf_emonavi.optim.state import State, local

# The fastest first. A path hands the blocks that it cannot take on to those after it.
PATHS = {"triton": gpu, "native": native, "fused": fused, "reference": reference}
DEFAULT_PATH = "native"  # Triton has to be asked for until it has passed its tests on a GPU


def path_name(block: Block, options: Options) -> str:
    names = list(PATHS)
    allowed = names[names.index(DEFAULT_PATH if options.path == "auto" else options.path) :]
    return next(name for name in allowed if PATHS[name].accepts(block))


def _path(block: Block, options: Options) -> ModuleType:
    return PATHS[path_name(block, options)]


def measure(loss: float, blocks: Sequence[Block], options: Options) -> tuple[float, Sums]:
    """The mean loss over all processes, and the sums of their common gradient."""
    body = head = squares = slope = 0.0
    has_head = options.head_rate and not all(block.group["head"] for block in blocks)
    for block in blocks:
        # A mean over processes counts a replicated tensor once, and each of n shards as 1/n.
        l1, l2_squared, dot = (block.shards * value / block.scale for value in _path(block, options).measure(block))
        body, head = (body, head + l1) if has_head and block.group["head"] else (body + l1, head)
        squares += l2_squared / block.scale
        slope += dot
    if options.synchronize:
        loss, body, head, squares, slope = engine.mean_over_processes((loss, body, head, squares, slope))
    return loss, Sums(body + head, math.sqrt(squares), slope, head)


def base_rate(group: Group, control: Control, options: Options) -> float:
    """η₀ for a group. With the automatic rate its `lr` is a multiplier, 1 unless a scheduler changes it."""
    found = controller.automatic_rate(control, group["head"], options)
    return float(group["lr"]) * (found if group["automatic"] else 1.0)


def apply(block: Block, control: Control, divisor: float, options: Options) -> None:
    """Update a block's weights by the step that `control` has just taken."""
    if options.use_shadow and abs(control.sigma) > controller.EXCITED:
        for weight, state in zip(block.weights, block.states, strict=True):
            _apply_shadow(weight, state, control)
    group, count = block.group, block.states[0]["step"] + 1
    for state in block.states:
        state["step"] = count
    beta1, beta2 = group["betas"]
    move = reference.Move(
        rate=base_rate(group, control, options),
        gain=control.gain,
        betas=(beta1, beta2),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        corrections=(1 - beta1**count, 1 - beta2**count) if options.bias_correction else (1.0, 1.0),
        divisor=divisor,
        average_weight=rate.average_weight(control.rate, control.steps),
        step=control.steps,
    )
    _path(block, options).update(block, move)


def average_idle(param: Tensor, state: State, control: Control) -> None:
    """A parameter with no gradient stays where it is, and its average goes on towards it."""
    if "average" in state:
        mean, weight = local(state["average"]), rate.average_weight(control.rate, control.steps)
        write(mean, reference.average(wide(mean), wide(local(param)), weight), phases(control.steps)[3])


def _apply_shadow(weight: Tensor, state: State, control: Control) -> None:
    shadow = local(state["shadow"])
    if state["shadow_generation"] == control.shadow.generation:
        results = reference.shadow(wide(weight), wide(shadow), control.sigma)
        for target, result, phase in zip((weight, shadow), results, phases(control.steps)[1:], strict=False):
            write(target, result, phase)
    else:
        shadow.copy_(weight)
        state["shadow_generation"] = control.shadow.generation
