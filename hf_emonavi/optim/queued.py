"""A step that the host queues on a GPU without waiting for its loss or its gradient.

The rate is planned from earlier steps, and a kernel adds what only this step can tell. The step's numbers are copied
back in the background, and reach the controller when it is next needed: in a plain loop, a whole step later.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from hf_emonavi.control import controller, rate, signal
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums
from hf_emonavi.optim import engine, gpu, update
from hf_emonavi.optim.blocks import Block, Marks
from hf_emonavi.optim.move import Group, Move
from hf_emonavi.optim.state import State


def accepts(blocks: Sequence[Block], control: Control, options: Options) -> bool:
    """The first step has no earlier one to plan from, and the shadow and the paper's σ need the host."""
    plain = options.is_adam and options.signal == "scale_free" and not options.use_shadow
    if not (plain and (control.signal.count or options.signed_loss)):
        return False
    device = blocks[0].weights[0].device
    return all(update.path_name(b, None, options) == "triton" and b.weights[0].device == device for b in blocks) and (
        not engine.shares_sums(options.synchronize) or engine.collective_device_type() == device.type
    )


@dataclass(frozen=True)
class Reading:
    """A loss and the sums of its gradient, which are still on the device."""

    totals: Tensor  # the loss, then the arguments of `update.as_sums`
    blocks: list[Block]
    marks: Marks

    @property
    def norm(self) -> Tensor:
        return self.totals[3].sqrt()

    def wait(self) -> tuple[float, Sums]:
        loss, *sums = self.totals.tolist()
        return loss, update.as_sums(*sums)


@dataclass(frozen=True)
class Step:
    """A queued step. It keeps no gradient alive."""

    numbers: Tensor  # the reading's totals and the late slope, on their way to the host
    copied: torch.cuda.Event | None
    states: list[State]
    groups: list[Group]  # as they were then

    def wait(self) -> tuple[float, Sums, float]:
        """Waits for this step alone, and not for what has been queued since."""
        if self.copied is not None:
            self.copied.synchronize()
        loss, *sums, late_slope = self.numbers.tolist()
        return loss, update.as_sums(*sums), late_slope

    def uncount(self) -> None:
        """If the device vetoed it."""
        for state in self.states:
            state["step"] -= 1


def measure(loss: float | Tensor, blocks: list[Block], marks: Marks, options: Options) -> Reading:
    """`update.measure`, with nothing read back."""
    device = blocks[0].weights[0].device
    totals = torch.zeros(5, dtype=torch.float64, device=device)
    totals[0].fill_(loss.reshape(()) if isinstance(loss, Tensor) else loss)
    for block, is_head in zip(blocks, update.heads(blocks, options), strict=True):
        sums = gpu.sums(block)
        totals[2 if is_head else 1].add_(sums[0], alpha=block.shards * block.pace)
        totals[3:].add_(sums[1:], alpha=block.shards)
    if engine.shares_sums(options.synchronize):
        dist.all_reduce(totals)
        totals /= engine.world_size()
    return Reading(totals, blocks, marks)


def apply(reading: Reading, groups: Sequence[Group], control: Control, options: Options) -> Step:
    """Queue the step that follows `control`."""
    heard, totals = control.signal, reading.totals
    known = (
        *(heard.short, heard.long, *signal.weights(heard, options)),
        *(options.alpha, options.min_gain, options.max_grad_norm or math.inf),
        *(rate.usual_loss(control.rate, heard, options), rate.TRUST_POWER, rate.MIN_TRUST),
        control.signed or options.signed_loss,
    )
    verdict, plans, late_slope = gpu.judge(totals, known), controller.ahead(control), totals.new_zeros(1)
    for block in reading.blocks:
        move, if_signed = (Move.of(block.group, False, plan, 1.0, options) for plan in plans)
        late_slope.add_(gpu.update(block, move, verdict, if_signed), alpha=int(block.late_slope))
    return Step(
        torch.cat([totals, late_slope]).to("cpu", non_blocking=True),
        torch.cuda.current_stream(totals.device).record_event() if totals.is_cuda else None,
        [state for block in reading.blocks for state in block.states],
        [{**group} for group in groups],
    )
