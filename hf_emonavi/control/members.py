"""The nine members, apart from their directions, which `optim/directions.py` has."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Member:
    # The automatic rate is set for Adam's direction, whose entries are mostly well below 1.
    rate_scale: float = 1.0
    elementwise: bool = False  # it treats each entry by itself, and so can be sharded
    defaults: dict[str, Any] = field(default_factory=dict)  # under either preset


_SMALL = {"average": False}  # a member that is chosen for its memory keeps no copy of the weights unasked
_SIGNS = {**_SMALL, "betas": (0.9, 0.99)}

MEMBERS = {
    "navi": Member(elementwise=True),
    "fact": Member(0.5, defaults=_SMALL),
    "lynx": Member(0.3, elementwise=True, defaults=_SIGNS),
    "clan": Member(),
    "zeal": Member(0.5, defaults=_SMALL),
    "neco": Member(0.5, defaults=_SIGNS),
    "sens": Member(elementwise=True),
    "airy": Member(0.5, defaults=_SMALL),
    "cats": Member(0.3, elementwise=True, defaults=_SIGNS),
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
