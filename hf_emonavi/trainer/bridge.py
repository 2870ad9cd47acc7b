"""Finding a Trainer's EmoNavi and its settings."""

from __future__ import annotations

from transformers import Trainer

from hf_emonavi.control.members import member_of
from hf_emonavi.control.options import build
from hf_emonavi.optim import EmoNavi
from hf_emonavi.trainer import card
from hf_emonavi.trainer.settings import Settings, resolve


def is_emonavi(optim: object) -> bool:
    """Whether `args.optim` names one of this package's optimizers."""
    return member_of(optim) is not None


def find_optimizer(trainer: Trainer) -> EmoNavi | None:
    """The trainer's EmoNavi, from within the wrappers of Accelerate and DeepSpeed."""
    optimizer = trainer.optimizer
    while optimizer is not None and not isinstance(optimizer, EmoNavi):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


def _given_class(trainer: Trainer) -> bool:
    cls = (trainer.optimizer_cls_and_kwargs or [None])[0]
    return isinstance(cls, type) and issubclass(cls, EmoNavi)


def wants_emonavi(trainer: Trainer) -> bool:
    return is_emonavi(trainer.args.optim) or _given_class(trainer) or find_optimizer(trainer) is not None


def card_section(trainer: Trainer) -> str:
    """Markdown that names EmoNAVI, the settings really used and why the run stopped; empty for other optimizers."""
    optimizer, callback = find_optimizer(trainer), getattr(trainer, "_emonavi", None)
    return card.section(optimizer, callback.schedule, callback.stopped) if optimizer and callback else ""


def settings_of(trainer: Trainer) -> Settings:
    if _given_class(trainer):
        cls, given = trainer.optimizer_cls_and_kwargs
        return resolve(trainer.args, build(given, cls.member))
    optimizer = find_optimizer(trainer)
    created = (
        is_emonavi(trainer.args.optim) and optimizer is not None and optimizer.options == resolve(trainer.args).options
    )
    return resolve(trainer.args, None if optimizer is None or created else optimizer.options)
