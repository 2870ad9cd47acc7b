"""The controller's stored record, from and to JSON, and from earlier formats."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from hf_emonavi.control.controller import Control
from hf_emonavi.control.rate import BODY, HEAD, MANY_CLASSES, GroupRate

Record = TypeVar("Record", bound=Any)


def from_format_2(control: dict[str, Any]) -> dict[str, Any]:
    """Format 1 is the same without `head_share`."""
    old, heard = control["rate"], control["signal"]
    found = {BODY: (old["value"], old["size"] - old["head_size"]), HEAD: (old["head_value"], old["head_size"])}
    rate = {
        **old,
        "groups": {
            name: {"value": value, "size": size, "last": size, "polyak": old["level"] / size}
            for name, (value, size) in found.items()
            if size > 0
        },
        "count": heard["count"],
        "opening": 0.0 if control["signed"] else old["opening"],
        "norm": 0.0,
        "slope": old["tangent"],
        "coefficient": old["boldness"] * old["reach"] / old["level"] if old["reach"] > 0 else old["boldness"],
    }
    classes = round(MANY_CLASSES * old.get("head_share", 1.0) ** 2)
    signal = {**heard, "last": heard["short"], "raised": 0}
    return {**control, "classes": classes, "guided": False, "rate": rate, "signal": signal}


def from_format_3(control: dict[str, Any]) -> dict[str, Any]:
    """The next gradient gives the stride."""
    return {**control, "rate": {**control["rate"], "stride": 0.0}}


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
