"""The two passes over the weights: measuring a gradient, and applying it. Both choose a path for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hf_emonavi.control import controller
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums
from hf_emonavi.optim import engine, fused, gpu, groups, native, reference, stacked
from hf_emonavi.optim.blocks import Block, Marks
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.rounding import wide, write
from hf_emonavi.optim.state import State, local

# The fastest first. A path hands the blocks that it cannot take on to those after it.
PATHS = {"triton": gpu, "native": native, "fused": fused, "reference": reference}
DEFAULT_PATH = "native"  # Triton has to be asked for until it has passed its tests on a GPU


@dataclass(frozen=True)
class Observed:
    """A loss and its gradient, between `observe` and `step`."""

    loss: float | None
    sums: Sums
    flaw: str | None
    blocks: list[Block]
    marks: Marks

    @property
    def norm(self) -> float:
        return self.sums.l2


def path_name(block: Block, move: Move | None, options: Options) -> str:
    names = list(PATHS)
    allowed = names[names.index(DEFAULT_PATH if options.path == "auto" else options.path) :]
    return next(name for name in allowed if PATHS[name].accepts(block, move))


def defer_slopes(blocks: Sequence[Block], options: Options) -> None:
    """Spare the first pass two of its three tensors. On several processes that would cost a second collective."""
    if options.is_adam and not options.use_shadow and not engine.shares_sums(options.synchronize):
        for block in blocks:
            kernel = path_name(block, None, options) == "native"
            block.late_slope = kernel and groups.rank_axis(block.group, options) is None


def measure(loss: float, blocks: Sequence[Block], names: Sequence[str], options: Options) -> tuple[float, Sums]:
    """The mean loss over all processes, and the sums of their common gradient. `names` are the rate groups."""
    sizes, squares, slope = dict.fromkeys(names, 0.0), 0.0, 0.0
    for block in blocks:
        # A mean over processes counts a replicated tensor once, and each of n shards as 1/n.
        sums = PATHS[path_name(block, None, options)].measure(block)
        l1, l2_squared, dot = (block.shards * value / block.scale for value in sums)
        sizes[groups.rate_group(block.group, options)] += block.rate_scale * l1
        squares += l2_squared / block.scale
        slope += dot
    totals = [loss, squares, slope, *sizes.values()]
    loss, squares, slope, *l1s = engine.mean_over_processes(totals) if options.synchronize else totals
    return loss, Sums({name: l1 for name, l1 in zip(names, l1s, strict=True) if l1 != 0}, math.sqrt(squares), slope)


def apply(block: Block, control: Control, divisor: float, options: Options) -> float:
    """Update a block's weights by the step that `control` has just taken. Returns its slope if that is late, or 0."""
    if options.use_shadow:
        for weight, state in zip(block.weights, block.states, strict=True):
            pulled, new = reference.shadow(wide(weight), reference.widened(state), control)
            if new:
                reference.store(weight, state, pulled, new, -control.steps)  # with other dithers than the step's
    move = Move.of(block.group, block.matrix, control, divisor, options)
    if stacked.accepts(block, move):
        (reference if options.path == "reference" else stacked).update(block, move)
        return 0.0
    slope = PATHS[path_name(block, move, options)].update(block, move)
    return float(slope) if block.late_slope else 0.0


def average_idle(param: Tensor, state: State, control: Control) -> None:
    """A parameter with no gradient stays where it is, and its average goes on towards it."""
    if "average" in state:
        mean, weight = local(state["average"]), controller.average_weight(control)
        write(mean, reference.average(wide(mean), wide(local(param)), weight), control.steps, "average")
