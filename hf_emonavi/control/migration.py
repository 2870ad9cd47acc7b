"""The controller's stored record, from and to JSON, and from earlier formats."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from hf_emonavi.control.controller import Control
from hf_emonavi.control.rate import BODY, HEAD, MANY_CLASSES, GroupRate

Record = TypeVar("Record", bound=Any)


def from_format_2(control: dict[str, Any]) -> dict[str, Any]:
    """Format 1 is the same without `head_share`."""
    old = control["rate"]
    groups = {BODY: {"value": old["value"], "size": old["size"] - old["head_size"], "peak_size": old["peak_size"]}}
    if old["head_size"]:
        groups[HEAD] = {"value": old["head_value"], "size": old["head_size"], "peak_size": 0.0}
    classes = round(MANY_CLASSES * old.get("head_share", 1.0) ** 2)
    return {**control, "classes": classes, "rate": {**old, "groups": groups}}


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
