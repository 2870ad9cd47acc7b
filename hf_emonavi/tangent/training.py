"""A training run as an update map, built on the optimizer's own step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_emonavi.control.controller import Control
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.control.options import Options, build
from hf_emonavi.control.rate import Rate
from hf_emonavi.control.stop import Stop
from hf_emonavi.optim import groups
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.groups import Part
from hf_emonavi.optim.state import State, prepare
from hf_emonavi.optim.step import Step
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
        """Without the counters, which grow with time by design."""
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
        epoch_steps: The steps in an epoch, if the brake is to know.
        head: The names of the weights of a classifier's output layer.
        classes: That layer's outputs, if they are not the length of its last weight.
        watch: Called with the state after each step.
        **options: Any of the optimizer's.
    """
    if member not in MEMBERS:
        raise ValueError(f"member must be one of {', '.join(MEMBERS)}, not {member!r}.")
    fixed = replace(build(options, member), path="reference", synchronize=False)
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

    def parts_at(now: Mapping[str, Any]) -> dict[str, Part]:
        group = {**now, "betas": (now["beta1"], now["beta2"]), "eps": fixed.eps, "automatic": fixed.lr is None}
        own = [{**group, "head": name in head, "params": [weight]} for name, weight in start.items()]
        return dict(zip(start, groups.split(own, (), list(map(groups.factor_named, start)), fixed), strict=True))

    def begin(theta: Tensor) -> Run:
        weights = {
            name: w.detach() + theta * direction[name] if name in direction else w.detach() for name, w in start.items()
        }
        states: dict[str, State] = {name: {} for name in weights}
        parts = parts_at(values | ({"beta1": 0.5} if wrt == "beta1" else {}))  # that tangent needs a first moment
        for name, state in states.items():
            prepare(start[name], state, parts[name].group, next(iter(parts[name].rank_axes), None), fixed)
            state.update({"average": weights[name]} if fixed.average else {})
        outputs = [len(torch.atleast_1d(weight)) for name, weight in weights.items() if name in head]
        control = Control(rate=Rate(classes=classes or outputs[-1])) if outputs else Control()
        return Run(weights, states, control, fixed.lr is None)

    def update(run: Run, theta: Tensor, step: int) -> Run:
        now: dict[str, Any] = values | ({wrt: theta} if isinstance(wrt, str) else {})
        settings = replace(fixed, alpha=now["alpha"], lr=None if fixed.lr is None else now["lr"])
        rate = replace(run.control.rate, epochs=step // epoch_steps if epoch_steps else 0)
        control = replace(run.control, rate=rate, stop=Stop())
        run = _step(replace(run, control=control), *_gradient(loss_of, run.weights, step), parts_at(now), settings)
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


@torch.no_grad()
def _step(run: Run, loss: Tensor, grads: Tensors, parts: Mapping[str, Part], options: Options) -> Run:
    """A step changes its tensors in place, which carries their tangents along, so it is given copies."""
    weights = {name: weight.clone() for name, weight in run.weights.items()}
    states = {
        name: {key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}
        for name, state in run.states.items()
    }
    alike: dict[tuple[Any, ...], Block] = {}
    for name, g in grads.items():
        part, state = parts[name], states[name]
        key = (part.group["head"], g.dtype, state["step"]) if part.rank_axes else (name,)  # factors are taken together
        block = alike.setdefault(key, Block(part, matrix=g.ndim > 1))
        block.add(weights[name], state, weights[name], g)
    blocks = list(alike.values())
    step = Step(
        loss,
        blocks,
        [part.group for part in parts.values()],
        options,
        lambda totals: totals.to("cpu", copy=True).unbind(),
    )
    step.decide(run.control)
    step.apply(blocks, [(weights[name], states[name]) for name in weights if name not in grads and options.average])
    step.close()
    return replace(run, weights=weights, states=states, control=step.learn(run.automatic))
