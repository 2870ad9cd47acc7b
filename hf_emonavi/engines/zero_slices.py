"""DeepSpeed ZeRO 1, 2 and 3, where the optimizer holds flat float32 slices and is stepped once for each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.emonavi import EmoNavi
from hf_emonavi.optim.groups import Part
from hf_emonavi.optim.sharding.engine import Engine, world_size
from hf_emonavi.optim.step import Step

SUPPORTED = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")


class ZeroSlices(Engine):
    loads_weights_last = True

    def __init__(self, model: Any, optimizer: EmoNavi, take_loss: Callable[[], torch.Tensor]) -> None:
        super().__init__(model)
        self.zero, self.optimizer, self.take_loss = model.optimizer, optimizer, take_loss
        if type(self.zero).__name__ not in SUPPORTED or getattr(model, "has_moe_layers", False):
            raise ValueError(
                f"This DeepSpeed config runs the optimizer in a {type(self.zero).__name__} or with expert parallelism. "
                "EmoNAVI supports plain ZeRO stages 1, 2 and 3."
            )
        self.stage3 = model.zero_optimization_stage() == 3
        self.pieces = (
            self.zero.fp32_partitioned_groups_flat if self.stage3 else self.zero.single_partition_of_fp32_groups
        )
        self.all_groups = optimizer.param_groups
        self._step: Step | None = None
        optimizer.factors = ()  # a slice cuts across matrices, so all take Adam's direction

    def step(self) -> None:
        """The first call of an update measures all slices, since the clip depends on the whole gradient."""
        if self._step is None:
            self._step = self.optimizer.measure(self.take_loss(), list(self._blocks()))
            self._step.decide(self.optimizer.control)
        self._step.apply([replace(block, shards=world_size()) for block in self.optimizer.gather()])

    def end_update(self) -> float | torch.Tensor:
        """The norm of the update's gradient; infinite if DeepSpeed found it so, and took no step."""
        step, self._step = self._step, None
        self.take_loss()
        if step is None:
            return math.inf
        self.optimizer.finish(step)
        return step.norm

    def _group(self, index: int) -> dict[str, Any]:
        return self.all_groups[self.zero.sub_group_to_group_id[index] if self.stage3 else index]

    def _blocks(self) -> Iterator[Block]:
        current = {id(param) for group in self.optimizer.param_groups for param in group["params"]}
        for index, piece in enumerate(self.pieces):
            # DeepSpeed has unscaled the slice that it is stepping. The others wait, still scaled, as runs of
            # per-parameter gradients, unless they are offloaded.
            held = [piece.grad] if piece.grad is not None else self.zero.averaged_gradients[index]
            grads = [grad.reshape(-1) for grad in held]
            scale = 1.0 if id(piece) in current else float(self.zero.loss_scale)
            # It is only measured, so the gradients can stand in for the weights.
            yield Block(Part(self._group(index), []), shards=world_size(), loss_scale=scale, weights=grads, grads=grads)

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
