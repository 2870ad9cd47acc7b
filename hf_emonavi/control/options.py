"""Every option of the optimizer, its presets and its allowed values."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

from hf_emonavi.control.members import MEMBERS


@dataclass(frozen=True)
class Options:
    """The defaults. `docs/reference/optimizer.md` says what each option does."""

    member: str = "navi"  # set by the class, and so not an option
    lr: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    direction: str = "auto"
    eps: float = 1e-8
    weight_decay: float = 0.0
    bias_correction: bool = True
    max_grad_norm: float | Literal["auto"] | None = "auto"
    average: bool = True
    signal: str = "scale_free"
    alpha: float = 1.0
    min_gain: float = 0.05
    steer: bool = True
    brake: bool = True
    head_rate: bool = True
    paced: bool = True
    signed_loss: bool = False
    fallback_lr: float = 5e-5
    stop_rule: str = "plateau"
    use_shadow: bool = False
    shadow_max_age: int | None = 32
    amsgrad: bool = False
    lynx_betas: tuple[float, float] = (0.9, 0.99)
    decoupled_weight_decay: bool = False
    unit_soft: bool = True
    filter_threshold: float = 1e-4
    path: str = "auto"
    synchronize: bool = True

    @property
    def is_adam(self) -> bool:
        """Whether the update is the plain one that every path has."""
        return self.member == "navi" and not self.amsgrad


NAMES = tuple(field.name for field in fields(Options) if field.name != "member")
TYPED = "_emonavi_set"  # an attribute of training arguments: the names of those that the user gave
# The average does momentum's job. A second moment that outlasted the rate's means would shrink the steps twice.
AUTOMATIC_BETAS = (0.0, 0.98)
USUAL_CLIP = 1.0
PER_GROUP = ("lr", "betas", "eps", "weight_decay")
_ONLY_FOR = {
    "amsgrad": ("navi", "fact", "clan", "zeal", "sens", "airy"),
    "lynx_betas": ("clan",),
    "decoupled_weight_decay": ("lynx", "clan", "neco", "cats"),
    "filter_threshold": ("sens", "airy", "cats"),
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "direction": "adam",
        "weight_decay": 0.01,
        "bias_correction": False,
        "max_grad_norm": None,
        "average": False,
        "signal": "absolute",
        "alpha": 5.0,
        "min_gain": 0.0,
        "stop_rule": "paper",
        "unit_soft": False,
    },
}


_Allowed = tuple[str, Callable[[Any], bool]]


def _number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _betas(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(_number(beta) and beta < 1 for beta in value)


def _one_of(*words: str) -> _Allowed:
    return f"one of {', '.join(map(repr, words))}", lambda value: value in words


_NUMBER: _Allowed = ("a finite number, 0 or more", _number)
_SWITCH: _Allowed = ("True or False", lambda value: isinstance(value, bool))
_ALLOWED: dict[str, _Allowed] = {
    "lr": ("a finite number, 0 or more, or None or 'auto'", lambda value: value in (None, "auto") or _number(value)),
    "betas": ("two numbers in [0, 1)", _betas),
    "lynx_betas": ("two numbers in [0, 1)", _betas),
    "filter_threshold": _NUMBER,
    "eps": ("a finite number above 0", lambda value: _number(value) and value > 0),
    "weight_decay": _NUMBER,
    "max_grad_norm": ("a finite number, 0 or more, or None or 'auto'", lambda v: v in (None, "auto") or _number(v)),
    "signal": _one_of("scale_free", "absolute", "relative"),
    "alpha": _NUMBER,
    "min_gain": ("a number in [0, 1]", lambda value: _number(value) and value <= 1),
    "fallback_lr": _NUMBER,
    "direction": _one_of("auto", "adam", "matrix"),
    "stop_rule": _one_of("plateau", "paper"),
    "path": _one_of("auto", "triton", "fused", "reference"),
    "shadow_max_age": ("a whole number above 0, or None", lambda v: v is None or (type(v) is int and v > 0)),
}


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first name in `given` that is not `known`, and suggest the nearest one that is."""
    names = sorted(known)
    for name in given:
        if name not in names:
            nearest = "lr" if name == "learning_rate" else difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ValueError(f"EmoNAVI has no option {name!r}. Did you mean {nearest!r}? Options: {', '.join(names)}.")


def checked(name: str, value: Any) -> Any:
    """`value` in the one form that is stored, or a ValueError that gives the allowed range."""
    allowed, accepts = _ALLOWED.get(name, _SWITCH)
    if not accepts(value):
        raise ValueError(f"EmoNAVI's {name} must be {allowed}, not {value!r}.")
    if name.endswith("betas"):
        return (float(value[0]), float(value[1]))
    if (name, value) in (("lr", "auto"), ("max_grad_norm", 0)):
        return None
    return float(value) if _number(value) and name != "shadow_max_age" else value


def build(given: Mapping[str, Any], member: str = "navi") -> Options:
    """The options of `given["preset"]`, with the rest of `given` on top."""
    refuse_unknown(given, (*NAMES, "preset"))
    preset = given.get("preset", "default")
    if preset not in tuple(PRESETS):
        raise ValueError(f"EmoNAVI's preset must be 'default' or 'paper', not {preset!r}.")
    merged = {**PRESETS[preset], **MEMBERS[member].defaults, **given}
    options = Options(member, **{name: checked(name, value) for name, value in merged.items() if name != "preset"})
    if "betas" not in merged and options.is_adam and options.average and options.lr is None and not options.signed_loss:
        options = replace(options, betas=AUTOMATIC_BETAS)
    for name, members in _ONLY_FOR.items():
        if member not in members and getattr(options, name) != getattr(Options, name):
            raise ValueError(f"{name} has no effect on emo{member}, only on {', '.join(f'emo{m}' for m in members)}.")
    if options.direction == "matrix" and not options.is_adam:
        raise ValueError("direction='matrix' takes the place of Adam's, so it is for emonavi without amsgrad.")
    if options.decoupled_weight_decay and not options.lr:
        raise ValueError("decoupled_weight_decay divides the decay by the rate, so it needs an lr above 0.")
    return options
