"""The controller's stored record, from and to JSON, and from earlier formats."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from hf_emonavi.control.controller import Control
from hf_emonavi.control.rate import BODY, BODY_LENGTH, HEAD, MANY_CLASSES, MEMORY, GroupRate

Record = TypeVar("Record", bound=Any)


def from_format_2(control: dict[str, Any]) -> dict[str, Any]:
    """As much of format 5 as `from_format_5` reads. Format 1 is the same as 2 without `head_share`."""
    old, heard = control["rate"], control["signal"]
    found = {BODY: (old["value"], old["size"] - old["head_size"]), HEAD: (old["head_value"], old["head_size"])}
    rate = {
        "groups": {name: {"value": value, "size": size} for name, (value, size) in found.items() if size > 0},
        "count": heard["count"],
        "level": old["level"],
        "opening": 0.0 if control["signed"] else old["opening"],
    }
    classes = round(MANY_CLASSES * old.get("head_share", 1.0) ** 2)
    return {**control, "classes": classes, "rate": rate, "signal": {**heard, "last": heard["short"], "raised": 0}}


def from_format_5(control: dict[str, Any]) -> dict[str, Any]:
    """Formats 3 and 4 differ only in what is dropped. The sum of squares is that of a run whose gradient was steady."""
    old = control["rate"]
    steps = MEMORY * (1 - (1 - 1 / MEMORY) ** old["count"])

    def group(value: float, size: float, **_: float) -> dict[str, float]:
        l2 = size * (old.get("stride") or value / BODY_LENGTH)  # before format 4, what keeps a classifier's rate
        return {"value": value, "wanted": 0.0, "l1": size, "l2": l2, "squares": steps * size**2, "last": size}

    rate = {
        "groups": {name: group(**saved) for name, saved in old["groups"].items()},
        "count": old["count"],
        "loss": old["level"],
        "unseen": old["level"],
        "peak": max(old["opening"], 0.0 if control["signed"] else old["level"]),
        "noise": 0.0,
        "steering": 1.0,
        "epochs": control["passes"],
        "classes": control["classes"],
    }
    return {**control, "task_began": 0, "rate": rate}


def read(saved: dict[str, Any]) -> Control:
    control = rebuild(Control(), saved)
    groups = {name: rebuild(GroupRate(), group) for name, group in saved["rate"]["groups"].items()}
    return replace(control, rate=replace(control.rate, groups=groups))


def rebuild(template: Record, saved: dict[str, Any]) -> Record:
    """The inverse of `dataclasses.asdict` and JSON."""
    values = {}
    for field in fields(template):
        default, value = getattr(template, field.name), saved[field.name]
        values[field.name] = rebuild(default, value) if is_dataclass(default) else _frozen(value)
    return replace(template, **values)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
