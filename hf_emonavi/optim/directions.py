"""The update as plain formulas, which change nothing that they are given. `matrix.py` has the matrix direction.

They take stacks of like tensors, as tensors × rows × columns, by name: "weight", "grad" and the buffers. A large tensor
may come some rows at a time, so what a direction needs of all its rows is added up first, by `totals`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hf_emonavi.control.controller import EXCITED, Control
from hf_emonavi.optim.move import Move
from hf_emonavi.optim.state import State

Stacks = dict[str, Tensor]


def _root(x: Tensor) -> Tensor:
    """√x, with a tangent of 0 at 0 in place of 0/0. LoRA's first step has such entries."""
    return x.sqrt() if unpack_dual(x).tangent is None else torch.where(x > 0, x, 1).sqrt() * (x > 0)


def toward(old: Tensor, new: Tensor, share: float) -> Tensor:
    return old.lerp(new, share.to(old) if isinstance(share, Tensor) else share)


def times(x: Tensor, factor: float | Tensor) -> Tensor:
    """A scalar may be a tensor with a tangent. A plain 1 is spared its pass."""
    return x * factor if isinstance(factor, Tensor) or factor != 1 else x


def _adam(g: Tensor, held: Stacks, move: Move) -> tuple[Tensor, Stacks]:
    (beta1, beta2), prefix = move.plan.betas, move.plan.prefix
    first, second, peak = (prefix + key for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    new = {second: toward(held[second], g * g, 1 - beta2)}
    if first in held:
        new[first] = toward(held[first], g, 1 - beta1)
    if peak in held:
        new[peak] = torch.maximum(held[peak], new[second])
    size = _root(times(new.get(peak, new[second]), 1 / move.correction(beta2))) + move.eps
    return times(new.get(first, g), 1 / move.correction(beta1)) / size, new


def _factor(g: Tensor, held: Stacks, columns: Tensor, move: Move) -> tuple[Tensor, Stacks]:
    beta = move.plan.betas[0]
    r, c = (g * g).mean(2, keepdim=True) + move.eps, columns + move.eps
    row, column = toward(held["row"], r.sqrt(), 1 - beta), toward(held["column"], c.sqrt(), 1 - beta)
    u = g / (row.sqrt() / move.correction(beta) * column.sqrt()).add_(move.eps)
    if move.plan.filter:
        u = u * (r > move.threshold) * (c > move.threshold)
    return u, {"row": row, "column": column}


def _of_blend(g: Tensor, b: Tensor, total: Tensor | None, move: Move) -> Tensor:
    if total is None:  # the sign; the cautious one only where the gradient agrees
        sign = b.sign()
        return sign * (sign * g).gt_(0) if move.plan.direction == "cautious" else sign
    if move.options.unit_soft:
        return b / (total + move.eps + b.abs())
    return b / (1 + b.abs()) * (_root(total) + move.eps)


def totals(held: Stacks, rows: int, move: Move) -> Stacks:
    """These rows' part of the means and sums over a whole tensor, which has `rows` of them."""
    plan, found = move.plan, {}
    if plan.factor:
        found["columns"] = (held["grad"] * held["grad"]).sum(1, keepdim=True) / (rows * move.divisor**2)
    if plan.blend and plan.direction == "soft":
        g = held["grad"] / move.divisor
        if move.options.unit_soft:
            b = toward(held["momentum"], g, 1 - plan.blend[0])
            found["soft"] = b.abs().sum((1, 2), keepdim=True) / (rows * g.shape[2])
        else:
            found["soft"] = g.square().sum((1, 2), keepdim=True)
    return found


def update(held: Stacks, whole: Stacks, move: Move) -> Stacks:
    """The stacks that change. `whole` is the sum of the `totals`."""
    new: Stacks = {}
    plan, w, g = move.plan, held["weight"], times(held["grad"], 1 / move.divisor)
    if plan.direction == "matrix":
        u = held["direction"]
    if plan.direction == "adam":
        u, new = _adam(g, held, move)
    if plan.factor:
        u, new = _factor(g, held, whole["columns"], move)
    if plan.blend:
        new["momentum"] = toward(held["momentum"], g, 1 - plan.blend[1])
        if plan.direction != "factor":
            u = _of_blend(g, toward(held["momentum"], g, 1 - plan.blend[0]), whole.get("soft"), move)
    if plan.filter and not plan.factor:
        # In place, the mask keeps its type. A product with booleans takes ten times as long on a CPU.
        u = u * (g.abs().ge_(move.threshold) if plan.filter == "gradient" else (g * g).gt_(move.threshold))
    w, length = times(w, move.keep), move.rate * move.gain
    new["weight"] = w - u * length if isinstance(length, Tensor) else w.sub(u, alpha=length)
    if "average" in held:
        new["average"] = toward(held["average"], new["weight"], move.average_weight)
    if move.push:
        new["weight"] = toward(new["weight"], new["average"], -move.push)
    return new if move.taken is None else {key: value.where(move.taken, held[key]) for key, value in new.items()}


def slope(held: Stacks) -> Tensor:
    """⟨g, w − w̄⟩, before the update."""
    g = held["grad"].flatten()
    return g.dot((held["weight"] - held["average"]).flatten()) if "average" in held else g.new_zeros(())


def shadow(w: Tensor, state: State, control: Control) -> State:
    """What changes before the step: while the run is excited, the weights are pulled towards their shadow."""
    emotion = abs(control.sigma)
    if emotion <= EXCITED:
        return {}
    if state["shadow_generation"] != control.shadow.generation:
        return {"shadow": w, "shadow_generation": control.shadow.generation}
    w = toward(w, state["shadow"], emotion)
    return {"weight": w, "shadow": toward(state["shadow"], w, 0.05)}
