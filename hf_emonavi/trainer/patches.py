"""The methods of Trainer that the import wraps. With any other optimizer, each only passes the call on.

The one patch that is not here is of `TrainingArguments`: `registration.py` makes it before Trainer is imported.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import transformers
from transformers import Trainer, TrainingArguments

from hf_emonavi.engines.choice import engine_of
from hf_emonavi.optim import CLASSES, EmoNavi
from hf_emonavi.substitution import substituted
from hf_emonavi.trainer import head
from hf_emonavi.trainer.bridge import is_emonavi, wants_emonavi
from hf_emonavi.trainer.settings import resolve
from hf_emonavi.trainer.subclass import WithEmoNavi

Method = Callable[..., Any]
_WRAPPED = "_emonavi_wrapped"


def _optimizer_class(stock: Method, args: TrainingArguments, *rest: Any, **named: Any) -> Any:
    if not is_emonavi(args.optim):
        return stock(args, *rest, **named)
    options = asdict(resolve(args).options)
    return CLASSES[options.pop("member")], options


def _create_optimizer(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if trainer.optimizer is not None or not wants_emonavi(trainer):
        return stock(trainer, *args, **kwargs)
    # Trainer takes each group's decay from the arguments, whatever the optimizer's options say.
    with substituted(vars(trainer.args), {"weight_decay": resolve(trainer.args).options.weight_decay}):
        optimizer = stock(trainer, *args, **kwargs)
    if isinstance(optimizer, EmoNavi):
        head.split_off(optimizer, trainer.model)
        optimizer.engine.loads_weights_last = sliced = engine_of(trainer).holds_optimizer
        if not sliced:
            optimizer.find_lora(trainer.model.named_parameters())
    return optimizer


def _train(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Someone else's Trainer gets our methods by becoming a subclass of its class. A trial may choose EmoNAVI later."""
    if not isinstance(trainer, WithEmoNavi) and (wants_emonavi(trainer) or kwargs.get("trial") is not None):
        trainer.__class__ = _with_emonavi(trainer.__class__)
    return stock(trainer, *args, **kwargs)


@functools.cache
def _with_emonavi(kind: type) -> type:
    return type(kind.__name__, (WithEmoNavi, kind), {"__module__": kind.__module__, "__doc__": kind.__doc__})


# A wrapper's first argument is the method that it replaces.
PATCHES = {"get_optimizer_cls_and_kwargs": _optimizer_class, "create_optimizer": _create_optimizer, "train": _train}
OVERRIDES = [name for name, value in vars(WithEmoNavi).items() if callable(value) and "emonavi" not in name]


def _wrapped(stock: Method, wrapper: Method) -> Method:
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped


def wrap_trainer() -> None:
    # Some are private, so a new release of Transformers may have dropped one.
    if missing := [name for name in (*PATCHES, *OVERRIDES) if not hasattr(Trainer, name)]:
        version = transformers.__version__
        raise ImportError(f"hf-emonavi does not support transformers {version}: Trainer has no {missing[0]}.")
    if not getattr(Trainer, _WRAPPED, False):
        for name, wrapper in PATCHES.items():
            wrapped = _wrapped(getattr(Trainer, name), wrapper)
            setattr(
                Trainer, name, staticmethod(wrapped) if isinstance(vars(Trainer).get(name), staticmethod) else wrapped
            )
        setattr(Trainer, _WRAPPED, True)
