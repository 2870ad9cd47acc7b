"""The directions of a step, each with the buffers that it keeps, and which of them each member takes.

The formulas change nothing that they are given. They take stacks of like tensors, as tensors × rows × columns, by name.
A large tensor may come some rows at a time, so what a direction needs of all its rows is added up first, by `totals`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hf_emonavi.control.options import Options

Stacks = dict[str, Tensor]


def _root(x: Tensor) -> Tensor:
    """√x, with a tangent of 0 at 0 in place of 0/0. LoRA's first step has such entries."""
    return x.sqrt() if unpack_dual(x).tangent is None else torch.where(x > 0, x, 1).sqrt() * (x > 0)


def toward(old: Tensor, new: Tensor, share: float) -> Tensor:
    return old.lerp(new, share.to(old) if isinstance(share, Tensor) else share)


def times(x: Tensor, factor: float | Tensor) -> Tensor:
    """A scalar may be a tensor with a tangent. A plain 1 is spared its sweep."""
    return x * factor if isinstance(factor, Tensor) or factor != 1 else x


@dataclass(frozen=True)
class Direction:
    options: Options
    betas: tuple[float, float]
    eps: float
    least: float = 0.0  # the filter leaves out gradients below this

    @property
    def buffers(self) -> tuple[str, ...]:
        """The entries of a tensor's state that it needs."""
        raise NotImplementedError

    @property
    def counter(self) -> str | None:
        """The entry that counts its steps."""
        return None

    @property
    def in_kernels(self) -> bool:
        return False

    def totals(self, g: Tensor, held: Stacks, rows: int) -> Stacks:
        """These rows' part of the means and sums over a whole tensor, which has `rows` of them."""
        return {}

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        """The direction of step number `count`, and the advanced buffers. `whole` is the sum of the `totals`."""
        raise NotImplementedError

    def correction(self, beta: float, count: int) -> float:
        """What an average from 0 is to be divided by."""
        return 1 - beta**count if self.options.bias_correction else 1.0

    def _filtered(self, u: Tensor, g: Tensor) -> Tensor:
        # In place, the mask keeps its type. A product with booleans takes ten times as long on a CPU.
        return u * g.abs().ge_(self.least) if self.least else u


@dataclass(frozen=True)
class Adam(Direction):
    prefix: str = ""  # of its entries, for a member with two of these

    @property
    def moments(self) -> tuple[str, str, str]:
        return f"{self.prefix}exp_avg", f"{self.prefix}exp_avg_sq", f"{self.prefix}max_exp_avg_sq"

    @property
    def buffers(self) -> tuple[str, ...]:
        needed = self.betas[0] > 0, True, self.options.amsgrad
        return tuple(key for key, wanted in zip(self.moments, needed, strict=True) if wanted)

    @property
    def counter(self) -> str:
        return f"{self.prefix}step"

    @property
    def in_kernels(self) -> bool:
        return not self.options.amsgrad

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        (beta1, beta2), (first, second, peak) = self.betas, self.moments
        new = {second: toward(held[second], g * g, 1 - beta2)}
        if first in held:
            new[first] = toward(held[first], g, 1 - beta1)
        if peak in held:
            new[peak] = torch.maximum(held[peak], new[second])
        size = _root(times(new.get(peak, new[second]), 1 / self.correction(beta2, count))) + self.eps
        return self._filtered(times(new.get(first, g), 1 / self.correction(beta1, count)) / size, g), new


class Matrix(Direction):
    """`matrix.py` works it out, and advances its buffers, before a backend's sweep. Every process keeps those whole."""

    buffers = ("exp_avg", "column_sq")
    counter = "step"
    in_kernels = True

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        return held["direction"], {}


class Factored(Direction):
    """The gradient over the root of its row's and its column's running size."""

    buffers: tuple[str, ...] = ("row", "column")
    counter = "factor_step"

    def totals(self, g: Tensor, held: Stacks, rows: int) -> Stacks:
        return {"columns": (g * g).sum(1, keepdim=True) / rows}

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        beta = self.betas[0]
        r, c = (g * g).mean(2, keepdim=True) + self.eps, whole["columns"] + self.eps
        row, column = toward(held["row"], r.sqrt(), 1 - beta), toward(held["column"], c.sqrt(), 1 - beta)
        u = g / (row.sqrt() / self.correction(beta, count) * column.sqrt()).add_(self.eps)
        return u * (r > self.least) * (c > self.least) if self.least else u, {"row": row, "column": column}


class Sign(Direction):
    """The sign of a blend of the gradient and its momentum."""

    buffers = ("momentum",)

    def blend(self, g: Tensor, held: Stacks) -> Tensor:
        return toward(held["momentum"], g, 1 - self.betas[0])

    def shape(self, blend: Tensor, g: Tensor, whole: Stacks) -> Tensor:
        return blend.sign()

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        u = self._filtered(self.shape(self.blend(g, held), g, whole), g)
        return u, {"momentum": toward(held["momentum"], g, 1 - self.betas[1])}


class CautiousSign(Sign):
    """Only where the gradient agrees."""

    def shape(self, blend: Tensor, g: Tensor, whole: Stacks) -> Tensor:
        sign = blend.sign()
        return sign * (sign * g).gt_(0)


class SoftSign(Sign):
    def totals(self, g: Tensor, held: Stacks, rows: int) -> Stacks:
        if self.options.unit_soft:
            return {"soft": self.blend(g, held).abs().sum((1, 2), keepdim=True) / (rows * g.shape[2])}
        return {"soft": g.square().sum((1, 2), keepdim=True)}

    def shape(self, blend: Tensor, g: Tensor, whole: Stacks) -> Tensor:
        if self.options.unit_soft:
            return blend / (whole["soft"] + self.eps + blend.abs())
        return blend / (1 + blend.abs()) * (_root(whole["soft"]) + self.eps)


@dataclass(frozen=True)
class Switching(Factored):
    """The factored direction, or `sign` in its place. The buffers of both advance on every step."""

    sign: Sign | None = None
    buffers = (*Sign.buffers, *Factored.buffers)

    def totals(self, g: Tensor, held: Stacks, rows: int) -> Stacks:
        return super().totals(g, held, rows) | (self.sign.totals(g, held, rows) if self.sign else {})

    def step(self, g: Tensor, held: Stacks, whole: Stacks, count: int) -> tuple[Tensor, Stacks]:
        u, new = super().step(g, held, whole, count)
        if self.sign is None:
            return u, new | {"momentum": toward(held["momentum"], g, 1 - self.betas[0])}
        u, momentum = self.sign.step(g, held, whole, count)
        return u, new | momentum


def of_member(options: Options, betas: tuple[float, float], eps: float, emotion: float, matrix: bool) -> Direction:
    """What a tensor does at |σ| = `emotion`. `matrix` says whether it has two or more axes."""
    given = options, betas, eps
    least = (options.filter_threshold * (1 + emotion)) ** 3  # the filter compares cube roots with its threshold
    match options.member:
        case "fact" if matrix:
            return Factored(*given)
        case "lynx":
            return Sign(*given)
        case "clan" if emotion > 0.6:
            return Sign(options, options.lynx_betas, eps)
        case "clan" if emotion > 0.3:
            return Factored(*given) if matrix else Adam(*given, prefix="fact_")
        case "zeal" if matrix:
            sign = (CautiousSign if emotion > 0.6 else SoftSign)(options, (betas[0], betas[0]), eps)
            return Switching(*given, sign=sign if emotion > 0.1 else None)
        case "neco":
            return (SoftSign if 0.2 < emotion <= 0.5 else CautiousSign)(*given)
        case "sens":
            return Adam(*given, least)
        case "airy":  # which filters by the square
            return Factored(*given, least) if matrix else Adam(*given, math.sqrt(least))
        case "cats":
            return Sign(*given, least)
    return Adam(*given)
