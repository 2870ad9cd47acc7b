"""The two passes over the weights: measuring a gradient, and applying it. Both choose a path for each tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from hf_emonavi.control import controller, rate
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums
from hf_emonavi.optim import engine, fused, reference, slots
from hf_emonavi.optim.slots import Slot, State


def _by_path(given: Iterable[Slot], options: Options) -> list[tuple[ModuleType, list[Slot]]]:
    alike = defaultdict(list)
    for slot in given:
        weight, grad = slot.weight, slot.grad
        dense = weight.is_contiguous() and grad.is_contiguous() and (slot.narrow is None or slot.narrow.is_contiguous())
        alike[weight.device, weight.dtype, grad.dtype, slot.average is None, slot.narrow is None, dense].append(slot)
    return [
        (fused if options.fused and dense and device.type in fused.DEVICES else reference, members)
        for (device, *_, dense), members in alike.items()
    ]


def measure(loss: float, parts: Iterable[tuple[float, float, Sequence[Slot]]], options: Options) -> tuple[float, Sums]:
    """The mean loss over all processes, and the sums of their common gradient.

    Each part is (shards, scale, slots): slots whose tensors are each one of `shards` distinct pieces of a parameter,
    with gradients that are `scale` times too large. A mean over processes counts a replicated piece once.
    """
    l1 = squares = slope = 0.0
    for shards, scale, given in parts:
        for path, members in _by_path(given, options):
            rows = path.measure(members).cpu().double().sum(0).tolist()
            l1 += shards * rows[0] / scale
            squares += shards * rows[1] / scale**2
            slope += shards * rows[2] / scale
    if options.synchronize:
        loss, l1, squares, slope = engine.mean_over_processes((loss, l1, squares, slope))
    return loss, Sums(l1, math.sqrt(squares), slope)


def base_rate(group: dict[str, Any], control: Control, options: Options) -> float:
    """η₀ for a group. With the automatic rate its `lr` is a multiplier, 1 unless a scheduler changes it."""
    return float(group["lr"]) * (controller.automatic_rate(control, options) if group["automatic"] else 1.0)


def apply(
    group: dict[str, Any], states: dict[Tensor, State], control: Control, divisor: float, options: Options
) -> None:
    """Update one group's weights by the step that `control` has just taken."""
    average_weight = rate.average_weight(control.rate, control.steps)
    by_count = defaultdict(list)
    for param in group["params"]:
        state, grad = states.get(param), param.grad
        if grad is None:
            if state and "average" in state:
                mean, weight = slots.local(state["average"]), slots.local(state.get("master", param))
                mean.copy_(reference.average(mean, weight, average_weight))
            continue
        if not state:  # a gradient that came after the loss was observed
            state = states[param]
            slots.prepare(param, state, options)
        slot = slots.slot(param, grad, state)
        if slot.narrow is not None:
            slots.follow_edits(slot.weight, slot.narrow)
        if options.use_shadow and abs(control.sigma) > controller.EXCITED:
            _apply_shadow(slot.weight, state, control)
        state["step"] += 1
        by_count[state["step"]].append(slot)

    beta1, beta2 = group["betas"]
    for count, given in by_count.items():
        move = reference.Move(
            rate=base_rate(group, control, options),
            gain=control.gain,
            betas=(beta1, beta2),
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            corrections=(1 - beta1**count, 1 - beta2**count) if options.bias_correction else (1.0, 1.0),
            divisor=divisor,
            average_weight=average_weight,
        )
        for path, members in _by_path(given, options):
            path.update(members, move)


def _apply_shadow(weight: Tensor, state: State, control: Control) -> None:
    shadow = slots.local(state["shadow"])
    if state["shadow_generation"] == control.shadow.generation:
        new_weight, new_shadow = reference.shadow(weight, shadow, control.sigma)
        weight.copy_(new_weight)
        shadow.copy_(new_shadow)
    else:
        shadow.copy_(weight)
        state["shadow_generation"] = control.shadow.generation
