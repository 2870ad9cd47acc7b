"""DeepSpeed ZeRO 1, 2 and 3, where the optimizer holds flat float32 slices and is stepped once for each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.optim import EmoNavi, slots
from hf_emonavi.optim.engine import Engine, world_size
from hf_emonavi.optim.slots import Slot

SUPPORTED = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")


class ZeroEngine(Engine):
    loads_weights_last = True

    def __init__(self, model: Any, optimizer: EmoNavi, take_loss: Callable[[], float]) -> None:
        super().__init__(model)
        self.zero, self.optimizer, self.take_loss = model.optimizer, optimizer, take_loss
        if type(self.zero).__name__ not in SUPPORTED or getattr(model, "has_moe_layers", False):
            raise ValueError(
                f"This DeepSpeed config runs the optimizer in a {type(self.zero).__name__} or with expert parallelism. "
                "EmoNAVI supports plain ZeRO stages 1, 2 and 3."
            )
        self.stage3 = model.zero_optimization_stage() == 3
        self.pieces: list[Tensor] = (
            self.zero.fp32_partitioned_groups_flat if self.stage3 else self.zero.single_partition_of_fp32_groups
        )
        self._norm: float | None = None
        self._divisor: float | None = None

    def step(self) -> None:
        """The first call of an update measures all slices, since the rate depends on the whole gradient."""
        optimizer = self.optimizer
        if self._norm is None:
            optimizer.observed = None
            optimizer.observe_parts(self.take_loss(), self._parts())
            self._norm = optimizer.observed.sums.l2 if optimizer.observed else 0.0
            self._divisor = optimizer.begin_update()
        optimizer.apply(self._divisor)

    def end_update(self) -> float:
        """The norm of the update's gradient; infinite if DeepSpeed found it so, and took no step."""
        norm, self._norm = self._norm, None
        self.take_loss()
        return math.inf if norm is None else norm

    def _parts(self) -> Iterator[tuple[float, float, list[Slot]]]:
        current = {id(param) for group in self.optimizer.param_groups for param in group["params"]}
        for index, piece in enumerate(self.pieces):
            state = self.optimizer.state[piece]
            slots.prepare(piece, state, self.optimizer.options)
            # DeepSpeed has unscaled the slice that it is stepping. The others wait, still scaled, as runs of
            # per-parameter gradients, unless they are offloaded.
            grads = [piece.grad] if piece.grad is not None else self.zero.averaged_gradients[index]
            whole, members, start = slots.slot(piece, grads[0], state), [], 0
            for grad in grads:
                span = slice(start, start + grad.numel())
                members.append(Slot._make(t if t is None else t[span] for t in whole)._replace(grad=grad.reshape(-1)))
                start = span.stop
            yield world_size(), 1.0 if id(piece) in current else float(self.zero.loss_scale), members

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        yield
        if not self.stage3:
            self.zero.update_lp_params()
            return
        self.zero.checkpoint_event_prologue()  # drops every gathered parameter
        with torch.no_grad():
            for held, piece in zip(self.zero.fp16_partitioned_groups_flat, self.pieces, strict=True):
                held.copy_(piece)
        self.zero.checkpoint_event_epilogue()  # gathers the small ones that are kept whole
