"""From training arguments to the optimizer's options, and back to the arguments that Trainer itself reads."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable
from typing import Any

from transformers import SchedulerType, TrainingArguments

from hf_emonavi.control.members import member_of
from hf_emonavi.control.options import NAMES, TYPED, USUAL_CLIP, Options, build, checked, refuse_unknown

MAX_OPTIM_ARGS = 2000  # characters
TRAINER_SWITCHES = ("auto_stop", "keep_schedule")
# TRL's trainers whose loss is a policy gradient's surrogate: it hovers around 0 and says nothing of progress.
POLICY_GRADIENT = ("GRPO", "RLOO", "PPO", "GMPO", "SDPO", "GSPO")

_ARGUMENTS = {
    "lr": "learning_rate",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    auto_stop: bool
    drop_schedule: bool  # Trainer's default linear decay gives way to none


def mark_as_set(args: TrainingArguments, names: Iterable[str]) -> None:
    """Have these arguments count as chosen by the user, even where they equal the default."""
    setattr(args, TYPED, sorted({*getattr(args, TYPED, ()), *names}))


def _is_set(args: TrainingArguments, name: str) -> bool:
    value, default = getattr(args, name), args.__dataclass_fields__[name].default
    # A float that was assigned later is another object too. But so is every float after pickling or set_optimizer().
    copied = args.adam_epsilon is not args.__dataclass_fields__["adam_epsilon"].default
    assigned = isinstance(default, float) and value is not default and not copied
    return name in getattr(args, TYPED, ()) or bool(value != default) or assigned


def parse_optim_args(text: str | None) -> dict[str, Any]:
    """`"betas=(0.9, 0.99), preset=paper"` as a dict of real types. Nothing in the text is executed."""
    text = text or ""
    if len(text) > MAX_OPTIM_ARGS:
        raise ValueError(f"optim_args has {len(text)} characters, and the limit is {MAX_OPTIM_ARGS}.")
    try:
        match ast.parse(f"options({text})", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=pairs) if all(pair.arg for pair in pairs):
                given = {str(pair.arg): _value(pair.value) for pair in pairs}
            case _:
                raise ValueError
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"optim_args must be name=value pairs between commas, such as 'alpha=0.5, betas=(0.9, 0.99)', not {text!r}."
        ) from None
    if len(given) < len(pairs):
        raise ValueError(f"optim_args gives an option twice: {text!r}.")
    refuse_unknown(given, (*NAMES, "preset", *TRAINER_SWITCHES))
    return given


def _value(node: ast.expr) -> Any:
    return _WORDS.get(node.id.lower(), node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def resolve(args: TrainingArguments, own: Options | None = None) -> Settings:
    """The settings that `args` ask for, or a ValueError that names what is wrong.

    `optim_args` wins over an argument that was set, and that over the preset. `own` are the options of an optimizer
    that the user built: of those, the arguments decide only the clipping.
    """
    given = parse_optim_args(args.optim_args)
    if not (isinstance(args.max_grad_norm, int | float) and args.max_grad_norm >= 0):
        raise ValueError(
            f"max_grad_norm must be a number, 0 or more, not {args.max_grad_norm!r}. Give 0 for no clipping, "
            "or leave it out for EmoNAVI's own."
        )
    auto_stop, keep_schedule = (checked(name, given.pop(name, False)) for name in TRAINER_SWITCHES)
    typed = given.keys() - {"max_grad_norm", "signed_loss"}
    member = own.member if own else member_of(args.optim) or "navi"
    for option, name in _ARGUMENTS.items():
        if _is_set(args, name):
            given.setdefault(option, getattr(args, name))
    if any(name in cls.__name__ for cls in type(args).__mro__ for name in POLICY_GRADIENT):
        given.setdefault("signed_loss", True)
    options = build({"fallback_lr": args.learning_rate, **given}, member)
    if "betas" not in given:  # one that was not typed keeps the default that the other options imply
        pairs = zip(("adam_beta1", "adam_beta2"), options.betas, strict=True)
        betas = [getattr(args, name) if _is_set(args, name) else beta for name, beta in pairs]
        options = dataclasses.replace(options, betas=checked("betas", betas))
    rate_is_set = "lr" in given and options.lr is not None
    if own is not None:
        if lost := sorted(name for name in typed if name == "preset" or getattr(options, name) != getattr(own, name)):
            raise ValueError(f"optim_args sets {', '.join(lost)}, but the optimizer is already built. Set it there.")
        taken = {name: getattr(options, name) for name in ("max_grad_norm", "signed_loss") if name in given}
        options, rate_is_set = dataclasses.replace(own, **taken), own.lr is not None
    if options.lr is None and "min_lr" in (args.lr_scheduler_kwargs or {}):
        raise ValueError(
            "lr_scheduler_kwargs has min_lr, a rate, but a schedule only multiplies EmoNAVI's automatic rate. "
            "Give min_lr_rate, or set learning_rate."
        )
    default_schedule = args.lr_scheduler_type == SchedulerType.LINEAR and not _is_set(args, "lr_scheduler_type")
    return Settings(options, auto_stop, default_schedule and not rate_is_set and not keep_schedule)


def as_arguments(args: TrainingArguments, settings: Settings) -> dict[str, Any]:
    """The values that Trainer must see, to group the parameters, make the scheduler and write a true model card."""
    options = settings.options
    values = {
        "adam_beta1": options.betas[0],
        "adam_beta2": options.betas[1],
        "adam_epsilon": options.eps,
        "weight_decay": options.weight_decay,
        "max_grad_norm": USUAL_CLIP if options.max_grad_norm == "auto" else options.max_grad_norm or 0.0,
    }
    if settings.drop_schedule:
        values["lr_scheduler_type"] = SchedulerType("constant_with_warmup" if args.get_warmup_steps(1) else "constant")
    return values
