"""The nine members. Each is a choice among a few directions, made from |σ| and whether the tensor is a matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Betas = tuple[float, float]


@dataclass(frozen=True)
class Plan:
    """What one tensor does in one step. `optim/directions.py` has the formulas."""

    direction: str  # "adam", "matrix", "factor", or of the blend: "sign", "cautious", "soft"
    betas: Betas
    blend: Betas | None = None  # if set, the momentum advances by these, whether or not the direction uses it
    factor: bool = False  # likewise the row and column statistics
    prefix: str = ""  # of Adam's buffers
    filter: str | None = None  # what the cube root is taken of: the "gradient", or its "square" (by row and column)
    decoupled: bool = False  # `decoupled_weight_decay` applies


@dataclass(frozen=True)
class Situation:
    emotion: float  # |σ|
    matrix: bool
    betas: Betas
    lynx_betas: Betas


def _navi(now: Situation) -> Plan:
    return Plan("adam", now.betas)


def _fact(now: Situation) -> Plan:
    return Plan("factor", now.betas, factor=True) if now.matrix else _navi(now)


def _lynx(now: Situation) -> Plan:
    return Plan("sign", now.betas, blend=now.betas, decoupled=True)


def _clan(now: Situation) -> Plan:
    if now.emotion > 0.6:
        return _lynx(replace(now, betas=now.lynx_betas))
    return replace(_fact(now), prefix="fact_") if now.emotion > 0.3 else _navi(now)


def _zeal(now: Situation) -> Plan:
    direction = "cautious" if now.emotion > 0.6 else "soft" if now.emotion > 0.1 else "factor"
    return Plan(direction, now.betas, blend=(now.betas[0], now.betas[0]), factor=True) if now.matrix else _navi(now)


def _neco(now: Situation) -> Plan:
    return replace(_lynx(now), direction="soft" if 0.2 < now.emotion <= 0.5 else "cautious")


def _filtered(plan: Callable[[Situation], Plan], kind: str) -> Callable[[Situation], Plan]:
    return lambda now: replace(plan(now), filter=kind)


@dataclass(frozen=True)
class Member:
    plan: Callable[[Situation], Plan]
    # The automatic rate is set for Adam's direction, whose entries are mostly well below 1.
    rate_scale: float = 1.0
    # For a member that treats each entry by itself, and so can be sharded: the buffers that it needs.
    elementwise: tuple[str, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)  # under either preset

    @property
    def small(self) -> bool:
        return self.defaults.items() >= _SMALL.items()


_ADAM = ("exp_avg", "exp_avg_sq")
_SMALL = {"average": False}  # a member that is chosen for its memory keeps no copy of the weights unasked
_SIGNS = {**_SMALL, "betas": (0.9, 0.99)}

MEMBERS = {
    "navi": Member(_navi, elementwise=_ADAM),
    "fact": Member(_fact, 0.5, defaults=_SMALL),
    "lynx": Member(_lynx, 0.3, ("momentum",), _SIGNS),
    "clan": Member(_clan),
    "zeal": Member(_zeal, 0.5, defaults=_SMALL),
    "neco": Member(_neco, 0.5, defaults=_SIGNS),
    "sens": Member(_filtered(_navi, "gradient"), elementwise=_ADAM),
    "airy": Member(_filtered(_fact, "square"), 0.5, defaults=_SMALL),
    "cats": Member(_filtered(_lynx, "gradient"), 0.3, ("momentum",), _SIGNS),
}
NAMES = {f"emo{member}": member for member in MEMBERS}


def member_of(optim: object) -> str | None:
    """The member that `args.optim` names, if any. It may be an enum member or a plain string."""
    return NAMES.get(getattr(optim, "value", str(optim)))


def refusal_of_shards(member: str) -> str:
    others = ", ".join(f"emo{name}" for name, other in MEMBERS.items() if other.elementwise)
    return (
        f"emo{member} cannot run under FSDP2 or ZeRO: it needs sums over whole tensors, which a shard does not have. "
        f"Use DDP, or one of {others}."
    )
