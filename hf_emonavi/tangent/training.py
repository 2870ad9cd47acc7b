"""A training run as an update map, built from the controller and the reference that the optimizer is tested against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.control import controller, scalar
from hf_emonavi.control.controller import Control
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options, build
from hf_emonavi.control.rate import Sums
from hf_emonavi.control.stop import Stop
from hf_emonavi.optim import groups, reference
from hf_emonavi.optim.groups import Group
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.state import State, prepare
from hf_emonavi.tangent.analysis import Tensors, Trace, detached, follow

SETTINGS = ("lr", "alpha", "beta1", "beta2", "weight_decay")

Loss = Callable[[Tensors, int], Tensor]


@dataclass(frozen=True)
class Run:
    """The full state. Its numbers carry their tangents, which `torch.autograd.forward_ad.unpack_dual` takes out."""

    weights: Tensors
    states: dict[str, State]
    control: Control
    automatic: bool

    def result(self) -> Tensors:
        return {name: self.states[name].get("average", weight) for name, weight in self.weights.items()}

    def numbers(self) -> dict[str, Tensor | float]:
        """Without the counters and the brake's running fit, which grow with time by design."""
        signal, found_rate = self.control.signal, self.control.rate
        found: dict[str, Tensor | float] = {"/short": signal.short, "/long": signal.long, **self.weights}
        for name, state in self.states.items():
            found |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, Tensor)}
        if self.automatic:
            for prefix, record in {"": found_rate, **found_rate.groups}.items():
                found |= {f"/{prefix}/{key}": value for key, value in vars(record).items() if isinstance(value, Tensor)}
        return found


def trace(
    loss_of: Loss,
    start: Mapping[str, Tensor],
    steps: int,
    wrt: str | Mapping[str, Tensor] = "lr",
    *,
    member: str = "navi",
    epoch_steps: int | None = None,
    head: Collection[str] = (),
    classes: int | None = None,
    watch: Callable[[Run], None] | None = None,
    **options: Any,
) -> Trace:
    """Train from `start`, and differentiate the result, which is the averaged weights if there are any.

    Args:
        loss_of: The loss at a dict of weights on a step, counted from 0. It must be the same on every call.
        start: The starting weights, in float64 or float32.
        wrt: One of SETTINGS, or a direction in the starting weights. With the automatic rate, "lr" is a multiplier.
        member: Such as "lynx" for EmoLynx.
        epoch_steps: The steps in a pass over the data, if the brake on memorising is to know.
        head: The names of the weights of a classifier's output layer.
        classes: That layer's outputs, if they are not the length of its last weight.
        watch: Called with the state after each step.
        **options: Any of the optimizer's.
    """
    if member not in MEMBERS:
        raise ValueError(f"member must be one of {', '.join(MEMBERS)}, not {member!r}.")
    fixed = build(options, member)
    if any(weight.dtype not in (torch.float32, torch.float64) for weight in start.values()):
        raise TypeError("trace needs weights in float32 or float64, since rounding has no derivative.")
    if isinstance(wrt, str) and wrt not in SETTINGS:
        raise ValueError(f"wrt must be one of {', '.join(SETTINGS)}, or a dict of directions, not {wrt!r}.")
    direction = {} if isinstance(wrt, str) else wrt
    if strangers := [name for name in direction if name not in start or direction[name].shape != start[name].shape]:
        raise ValueError(f"The direction's {strangers[0]!r} matches no starting weight in name and shape.")
    values = {
        "lr": 1.0 if fixed.lr is None else fixed.lr,
        "alpha": fixed.alpha,
        "beta1": fixed.betas[0],
        "beta2": fixed.betas[1],
        "weight_decay": fixed.weight_decay,
    }

    def groups_at(now: Mapping[str, Any]) -> dict[str, Group]:
        group = {**now, "betas": (now["beta1"], now["beta2"]), "eps": fixed.eps, "automatic": fixed.lr is None}
        return {
            name: {**group, "head": name in head, "lora": groups.factor_named(name) if weight.ndim == 2 else ""}
            for name, weight in start.items()
        }

    def begin(theta: Tensor) -> Run:
        weights = {
            name: w.detach() + theta * direction[name] if name in direction else w.detach() for name, w in start.items()
        }
        states: dict[str, State] = {name: {} for name in weights}
        roles = groups_at(values | ({"beta1": 0.5} if wrt == "beta1" else {}))  # that tangent needs a first moment
        for name, state in states.items():
            prepare(start[name], state, roles[name], fixed)
            state.update({"average": weights[name]} if fixed.average else {})
        outputs = [len(torch.atleast_1d(weight)) for name, weight in weights.items() if name in head]
        control = Control(classes=classes or outputs[-1]) if outputs else Control()
        return Run(weights, states, control, fixed.lr is None)

    def update(run: Run, theta: Tensor, step: int) -> Run:
        now: dict[str, Any] = values | ({wrt: theta} if isinstance(wrt, str) else {})
        settings = replace(fixed, alpha=now["alpha"], lr=None if fixed.lr is None else now["lr"])
        control = replace(run.control, passes=step // epoch_steps if epoch_steps else 0, stop=Stop())
        run = _step(replace(run, control=control), *_gradient(loss_of, run.weights, step), groups_at(now), settings)
        if watch:
            watch(run)
        return run

    return follow(update, begin, values[wrt] if isinstance(wrt, str) else 0.0, steps, Run.numbers, Run.result)


def _gradient(loss_of: Loss, weights: Tensors, step: int) -> tuple[Tensor, Tensors]:
    leaves = {name: detached(weight).requires_grad_() for name, weight in weights.items()}
    with torch.enable_grad():
        loss = loss_of(leaves, step).reshape(())
        # Without create_graph, some backward formulas use kernels that cannot carry a tangent.
        grads = torch.autograd.grad(loss, list(leaves.values()), create_graph=True, allow_unused=True)
    return detached(loss).cpu().double(), {
        name: detached(g) for name, g in zip(leaves, grads, strict=True) if g is not None
    }


def _step(run: Run, loss: Any, grads: Tensors, roles: Mapping[str, Group], options: Options) -> Run:
    means = run.result()
    rows = {name: reference.sums(run.weights[name], g, means[name]).cpu().double() for name, g in grads.items()}
    _, squares, slope = torch.stack(list(rows.values())).sum(0)
    l1: dict[str, Any] = {}
    for name, row in rows.items():
        key = groups.rate_group(roles[name], options)
        l1[key] = l1.get(key, 0) + row[0]
    sums = Sums(l1, scalar.sqrt(squares), slope)
    if reason := controller.flaw(run.control, loss, sums, options):
        return replace(run, control=controller.skip(run.control, reason))
    control = controller.decide(run.control, options, loss)
    divisor = controller.clip_divisor(sums.l2, options)
    weights, states = dict(run.weights), {name: dict(state) for name, state in run.states.items()}
    for name, state in states.items():
        move = Move.of(roles[name], weights[name].ndim > 1, control, divisor, options)
        if name in grads and options.use_shadow:
            weights[name], changed = reference.shadow(weights[name], state, control)
            state |= changed
        if name in grads:
            weights[name], changed = reference.step(weights[name], grads[name], state, move)
            state |= changed
        elif options.average:
            state["average"] = reference.average(state["average"], weights[name], move.average_weight)
    return replace(
        run, weights=weights, states=states, control=controller.learn(control, loss, sums, run.automatic, options)
    )
