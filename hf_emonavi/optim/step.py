"""One update: measure the gradient, decide the scalars, apply them, and tell the controller what was measured.

Plain loops, Trainer, FSDP2, ZeRO and tangents all go through `Step`. On a GPU the host need not wait for any of it:
the scalars come from earlier steps, the device works out the clip and the veto of a bad step, and the numbers are
copied back in the background until `learn` asks for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.control import controller, scalar
from hf_emonavi.control.controller import EXCITED, Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums
from hf_emonavi.optim import backends, directions, rounding
from hf_emonavi.optim.backends import factors, gpu
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.groups import Group, rate_group
from hf_emonavi.optim.move import Move, base_rate
from hf_emonavi.optim.sharding import engine
from hf_emonavi.optim.sharding.dtensor import local
from hf_emonavi.optim.state import State, create

LOSS, SQUARES, GROUPS, SLOPE = 0, 1, 2, -1  # places in a step's totals; each rate group has two, from GROUPS on
SHADOW_RATE = 0.05  # the paper's
CLIP_EPS = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`


class Step:
    """Call `decide`, `apply` for all blocks, `close` and `learn`, in that order."""

    def __init__(
        self,
        loss: float | Tensor | None,
        blocks: list[Block],
        groups: Sequence[Group],
        options: Options,
        read: Callable[[Tensor], Sequence[Any]] = methodcaller("tolist"),
    ) -> None:
        """Measure. `groups` are all of the optimizer's, and `read` makes the controller's numbers of a vector."""
        self.blocks, self.groups, self.options, self.read = blocks, groups, options, read
        self.has_loss, self.names = loss is not None, sorted({rate_group(group, options) for group in groups})
        self.totals = self._measure(0.0 if loss is None else loss, blocks)
        self.norm = self.totals[SQUARES].sqrt()
        self.loss_scale = self._slope_scale = 1.0
        self._divisor: float | Tensor | None = None  # None for a step that is known to be bad
        self._counted: list[tuple[list[State], str]] = []
        self._copied: torch.cuda.Event | None = None
        self.deferred = False

    def _measure(self, loss: float | Tensor, blocks: Sequence[Block]) -> Tensor:
        device = blocks[0].grads[0].device
        totals = torch.zeros(GROUPS + 2 * len(self.names) + 1, dtype=rounding.widest(device), device=device)
        totals[LOSS].fill_(loss.reshape(()) if isinstance(loss, Tensor) else loss)
        for block in blocks:
            l1, squares = backends.choose(block, self.options).measure(block).to(device).unbind()
            # A mean over processes counts a replicated tensor once, and each of n shards as 1/n.
            weight = block.shards / block.loss_scale
            place = GROUPS + 2 * self.names.index(rate_group(block.part.group, self.options))
            totals[place].add_(l1, alpha=weight * block.part.scale)
            totals[place + 1].add_(squares, alpha=weight / block.loss_scale)
        totals[SQUARES] = totals[GROUPS + 1 : SLOPE : 2].sum()
        self._share(totals)
        return totals

    def _share(self, totals: Tensor) -> None:
        if self.options.synchronize:
            engine.average_over_processes(totals)

    def _heard(self) -> tuple[float | None, Sums]:
        """Waits for this step's numbers, but not for work that was queued after it."""
        if self._copied is not None:
            self._copied.synchronize()
        (loss, squares, *sizes, slope), unit = self.read(self.totals), 1 / self.loss_scale
        pairs = zip(self.names, sizes[::2], sizes[1::2], strict=True)
        norms = {name: (l1 * unit, scalar.sqrt(own) * unit) for name, l1, own in pairs if l1 != 0}
        norm = scalar.sqrt(squares) if squares > 0 else squares  # which may be NaN
        slope = slope * unit * self._slope_scale if math.isfinite(slope) else 0.0
        return loss if self.has_loss else None, Sums(norms, norm * unit, slope)

    def skip_reason(self, control: Control) -> str | None:
        return controller.skip_reason(control, *self._heard(), self.options)

    def decide(
        self, control: Control, loss_scale: float = 1.0, changed: list[Block] | None = None, may_defer: bool = False
    ) -> None:
        """`changed` are the blocks as they are now, if the caller has touched the gradients since `__init__`."""
        options, self.before, self.loss_scale = self.options, control, loss_scale
        self.deferred = (
            may_defer
            and (loss_scale, changed) == (1, None)
            and not (options.use_shadow or controller.needs_own_loss(options))
            and all(block.weights[0].device.type in gpu.DEVICES for block in self.blocks)
        )
        if self.deferred:
            self._divisor, loss = self._divisor_on_device(control), None
        else:
            loss, sums = self._heard()
            if controller.skip_reason(control, loss, sums, options):
                return
            norm = sums.l2
            if changed is not None:  # the caller may have clipped too: do not clip twice
                self.blocks, norm = changed, math.sqrt(self._measure(0.0, changed)[SQUARES]) / loss_scale
                self._slope_scale = sums.l2 / norm if norm else 0.0
            self._divisor = loss_scale * max(1.0, (norm + CLIP_EPS) / controller.clip_limit(control, options))
        self.control = controller.decide(control, options, loss, self.has_loss)
        first = {group["head"]: group for group in reversed(self.groups)}
        self.rates = {"base_lr": base_rate(first.get(False, self.groups[0]), self.control, options)}
        if len(first) == 2:
            self.rates["head_lr"] = base_rate(first[True], self.control, options)

    def _divisor_on_device(self, control: Control) -> Tensor:
        """What clips the gradient, or a number that is not finite where there is a `controller.skip_reason`."""
        sound = torch.linalg.vector_norm(self.totals, 1) < math.inf
        if self.has_loss and not (control.signed or self.options.signed_loss):
            sound &= self.totals[:GROUPS].any()
        return ((self.norm + CLIP_EPS) / controller.clip_limit(control, self.options)).clamp_min_(1).div_(sound)

    def apply(self, blocks: Sequence[Block], idle: Sequence[tuple[Tensor, State]] = ()) -> None:
        """Move these weights. An `idle` one has no gradient: it stays, and its average goes on towards it."""
        if self._divisor is None:
            return
        for param, state in idle:
            mean, weight = local(state["average"]), controller.average_weight(self.control)
            moved = directions.toward(rounding.wide(mean), rounding.wide(local(param)), weight)
            rounding.write(mean, moved, self.control.steps, "average")
        for block in blocks:
            if self.options.use_shadow and abs(self.control.sigma) > EXCITED:
                _pull_to_shadow(block, self.control)
            divisor = self._divisor
            divisor = divisor.to(block.weights[0].device) if isinstance(divisor, Tensor) else divisor
            move = Move.of(block, self.control, divisor, self.options)
            self._count(block, move)
            for batch in factors.with_directions(block, move) if block.part.rank_axes else [block]:
                slope = backends.choose(batch, self.options, move.direction).update(batch, move)
                self.totals[SLOPE].add_(slope.to(self.totals.device), alpha=block.shards)

    def _count(self, block: Block, move: Move) -> None:
        direction = move.direction
        for key in [key for key in direction.buffers if key not in block.states[0]]:  # a member takes a new direction
            for param, state in zip(block.params, block.states, strict=True):
                state[key] = create(param, key)
        if direction.counter:
            for state in block.states:
                state[direction.counter] = move.count
            self._counted.append((block.states, direction.counter))

    def close(self) -> None:
        """After the last `apply`. From here on the step keeps no gradient alive."""
        self.blocks, device = [], self.totals.device
        if self._divisor is not None and self.options.average:
            self._share(self.totals[SLOPE:])
        if self.deferred:
            self.totals = self.totals.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def learn(self, automatic: bool) -> Control:
        """The controller's record after this step."""
        loss, sums = self._heard()
        if reason := controller.skip_reason(self.before, loss, sums, self.options):
            for states, counter in self._counted:  # the device vetoed it
                for state in states:
                    state[counter] -= 1
            return controller.skip(self.before, reason)
        return self.control if loss is None else controller.learn(self.control, loss, sums, automatic, self.options)


def _pull_to_shadow(block: Block, control: Control) -> None:
    """Before the step of an excited run, the weights are pulled towards their shadow, which follows them slowly."""
    for weight, shadow, state in zip(block.weights, block.column("shadow"), block.states, strict=True):
        followed = rounding.wide(weight)
        if state["shadow_generation"] == control.shadow.generation:
            pulled = directions.toward(followed, rounding.wide(shadow), abs(control.sigma))
            followed = directions.toward(rounding.wide(shadow), pulled, SHADOW_RATE)
            rounding.write(weight, pulled, -control.steps, "weight")  # with other dithers than the step's
        rounding.write(shadow, followed, -control.steps, "shadow")
        state["shadow_generation"] = control.shadow.generation
