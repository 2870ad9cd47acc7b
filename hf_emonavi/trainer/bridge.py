"""Finding a Trainer's EmoNavi and its settings, and what holds while the two train."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from transformers import Trainer

from hf_emonavi.control.members import member_of
from hf_emonavi.control.options import build
from hf_emonavi.engines import engine as layouts
from hf_emonavi.optim import EmoNavi
from hf_emonavi.trainer import card
from hf_emonavi.trainer.callback import EmoNaviCallback
from hf_emonavi.trainer.settings import Settings, as_arguments, resolve, substituted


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


def _settings(trainer: Trainer) -> Settings:
    if _given_class(trainer):
        cls, given = trainer.optimizer_cls_and_kwargs
        return resolve(trainer.args, build(given, cls.member))
    optimizer = find_optimizer(trainer)
    created = (
        is_emonavi(trainer.args.optim) and optimizer is not None and optimizer.options == resolve(trainer.args).options
    )
    return resolve(trainer.args, None if optimizer is None or created else optimizer.options)


@contextlib.contextmanager
def training(trainer: Trainer, resuming: bool) -> Iterator[None]:
    """Everything that holds only while `train()` runs."""
    settings = _settings(trainer)
    callback = EmoNaviCallback(trainer, settings, functools.partial(find_optimizer, trainer))
    with contextlib.ExitStack() as stack:
        stack.enter_context(layouts.checked(trainer, settings))
        if (used := find_optimizer(trainer)) and used.control.steps:
            # Go on from what the user sees as the result: the checkpoint just loaded, or else the average.
            used.holds_average |= resuming
            used.restart()
        trainer._emonavi = callback
        schedule = {
            name: value for name, value in as_arguments(trainer.args, settings).items() if name == "lr_scheduler_type"
        }
        stack.enter_context(substituted(vars(trainer.args), schedule))
        trainer.add_callback(callback)
        stack.callback(trainer.remove_callback, callback)
        try:
            yield
        except BaseException:
            callback.on_interruption()
            raise
