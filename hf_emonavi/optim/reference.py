"""The update as plain formulas, with nothing changed in place. Every faster path is tested against these.

`state` maps names to a tensor's buffers, and one that is not there yet is 0.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hf_emonavi.control.controller import EXCITED, Control
from hf_emonavi.optim import matrix, rounding
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.state import State, buffer, local


def _root(x: Tensor) -> Tensor:
    """√x, with a tangent of 0 at 0 in place of 0/0. LoRA's first step has such entries."""
    return torch.where(x > 0, x, 1).sqrt() * (x > 0)


def _adam(g: Tensor, state: State, move: Move) -> tuple[Tensor, State]:
    (beta1, beta2), prefix = move.plan.betas, move.plan.prefix
    count = state.get(prefix + "step", 0) + 1
    m = beta1 * state.get(prefix + "exp_avg", 0) + (1 - beta1) * g
    v = beta2 * state.get(prefix + "exp_avg_sq", 0) + (1 - beta2) * g * g
    new = {prefix + "step": count, prefix + "exp_avg_sq": v}
    if beta1 > 0 or prefix + "exp_avg" in state:
        new[prefix + "exp_avg"] = m
    if move.options.amsgrad:
        v = new[prefix + "max_exp_avg_sq"] = torch.maximum(state.get(prefix + "max_exp_avg_sq", v), v)
    return (m / move.correction(beta1, count)) / (_root(v / move.correction(beta2, count)) + move.eps), new


def of_factors(g: Tensor, momentum: Tensor, column_sq: Tensor, move: Move) -> list[Tensor]:
    """`matrix.direction` for stacks whose rank may be along either axis."""
    found = matrix.direction(*(x.mT if move.rank_axis else x for x in (g, momentum, column_sq)), move.eps)
    return [x.mT if move.rank_axis else x for x in found]


def _factor(g: Tensor, state: State, move: Move) -> tuple[Tensor, State]:
    beta, count = move.plan.betas[0], state.get("factor_step", 0) + 1
    r = (g * g).mean(tuple(range(1, g.ndim)), keepdim=True) + move.eps
    c = (g * g).mean(0, keepdim=True) + move.eps
    row = beta * state.get("row", 0) + (1 - beta) * r.sqrt()
    column = beta * state.get("column", 0) + (1 - beta) * c.sqrt()
    u = g / ((row * column).sqrt() / move.correction(beta, count) + move.eps)
    if move.plan.filter:
        u = u * (r > move.threshold) * (c > move.threshold)
    return u, {"factor_step": count, "row": row, "column": column}


def _blend(g: Tensor, state: State, move: Move) -> tuple[Tensor, State]:
    p, q = move.plan.blend or (0.0, 0.0)
    b = p * state.get("momentum", 0) + (1 - p) * g
    if move.plan.direction == "soft" and move.options.unit_soft:
        u = b / (b.abs().mean() + move.eps + b.abs())
    elif move.plan.direction == "soft":
        u = b / (1 + b.abs()) * (_root((g * g).sum()) + move.eps)
    elif move.plan.direction == "cautious":
        u = b.sign() * (b.sign() == g.sign())
    else:
        u = b.sign()
    return u, {"momentum": q * state.get("momentum", 0) + (1 - q) * g}


def step(w: Tensor, g: Tensor, state: State, move: Move) -> tuple[Tensor, State]:
    """The next weights, and the entries of `state` that change."""
    new: State
    plan, g, new = move.plan, g / move.divisor, {}
    if plan.direction == "adam":
        u, new = _adam(g, state, move)
    if plan.direction == "matrix":
        u, m, v = (x[0] for x in of_factors(g[None], state["exp_avg"][None], state["column_sq"][None], move))
        new = {"step": state["step"] + 1, "exp_avg": m, "column_sq": v}
    if plan.factor:
        u, new = _factor(g, state, move)
    if plan.blend:
        of_blend, blended = _blend(g, state, move)
        u, new = u if plan.direction == "factor" else of_blend, new | blended
    if plan.filter and not plan.factor:
        u = u * (g.abs() >= move.threshold if plan.filter == "gradient" else g * g > move.threshold)
    w = w * (1 - move.rate * move.weight_decay) - move.rate * move.gain * u
    if "average" in state:
        new["average"] = average(state["average"], w, move.average_weight)
    return w, new


def average(mean: Tensor, w: Tensor, weight: float) -> Tensor:
    return mean + weight * (w - mean)


def shadow(w: Tensor, state: State, control: Control) -> tuple[Tensor, State]:
    """Before the step: the weights, pulled towards their shadow while the run is excited, and what changes."""
    emotion = abs(control.sigma)
    if emotion <= EXCITED:
        return w, {}
    if state["shadow_generation"] != control.shadow.generation:
        return w, {"shadow": w, "shadow_generation": control.shadow.generation}
    w = (1 - emotion) * w + emotion * state["shadow"]
    return w, {"shadow": average(state["shadow"], w, 0.05)}


def sums(w: Tensor, g: Tensor, mean: Tensor) -> Tensor:
    """‖g‖₁, ‖g‖₂² and ⟨g, w − w̄⟩."""
    return torch.stack([g.abs().sum(), (g * g).sum(), (g * (w - mean)).sum()])


# What every path has.


def accepts(block: Block, move: Move | None) -> bool:
    """Whether this path can measure the block, or with a move, update it."""
    return True


def measure(block: Block) -> tuple[float, float, float]:
    columns = zip(block.weights, block.grads, block.averages or block.weights, strict=True)
    rows = torch.stack([sums(*map(rounding.wide, tensors)) for tensors in columns])
    l1, squares, slope = rows.cpu().double().sum(0).tolist()
    return l1, squares, slope


def update(block: Block, move: Move) -> None:
    for w, g, state in zip(block.weights, block.grads, block.states, strict=True):
        store(w, state, *step(rounding.wide(w), rounding.wide(g), widened(state), move), move.step)


def widened(state: State) -> State:
    return {key: rounding.wide(local(value)) if isinstance(value, Tensor) else value for key, value in state.items()}


def store(w: Tensor, state: State, new_w: Tensor, new: State, step_number: int) -> None:
    for key, value in new.items():
        if isinstance(value, Tensor):
            rounding.write(local(buffer(w, state, key)), value, step_number, key)
        else:
            state[key] = value
    rounding.write(w, new_w, step_number, "weight")
