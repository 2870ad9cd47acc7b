"""Every method of Transformers and Accelerate that is wrapped, in one table, and the code that puts it in place.

The one that is not here is `TrainingArguments.__post_init__`: `registration.py` wraps it before Trainer is imported.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers import Trainer

from hf_emonavi.trainer import bridge, wrappers
from hf_emonavi.trainer.settings import substituted

ON_IMPORT = "on the class, from the import on; with any other optimizer it only passes the call on"
FOR_GOOD = "on a trainer that has trained with EmoNAVI"
IN_TRAINING = "on such a trainer, while train() runs"

_WRAPPED = "_emonavi_wrapped"


def _training_loop(stock: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if not bridge.wants_emonavi(trainer):
        return stock(trainer, *args, **kwargs)
    if not hasattr(trainer, "_emonavi"):
        for owner, name, wrapped in _bound(trainer, FOR_GOOD):
            setattr(owner, name, wrapped)
    with contextlib.ExitStack() as stack:
        stack.enter_context(bridge.training(trainer, resuming=kwargs.get("resume_from_checkpoint") is not None))
        for owner, name, wrapped in _bound(trainer, IN_TRAINING):
            stack.enter_context(substituted(vars(owner), {name: wrapped}))
        return stock(trainer, *args, **kwargs)


# A wrapper's first argument is the method that it replaces. One on a trainer gets that trainer next.
PATCHES: dict[str, tuple[str, Callable[..., Any]]] = {
    "get_optimizer_cls_and_kwargs": (ON_IMPORT, wrappers.optimizer_class),
    "create_optimizer": (ON_IMPORT, wrappers.create_optimizer),
    # Not train() itself, which goes on to change the arguments for each trial of a search.
    "_inner_training_loop": (ON_IMPORT, _training_loop),
    "evaluation_loop": (FOR_GOOD, wrappers.evaluation_loop),
    "save_model": (FOR_GOOD, wrappers.save_model),
    "create_model_card": (FOR_GOOD, wrappers.create_model_card),
    "accelerator.prepare": (IN_TRAINING, wrappers.prepare),
    "accelerator.backward": (IN_TRAINING, wrappers.backward),
    "get_batch_samples": (IN_TRAINING, wrappers.count_labels),
    "_clip_grad_norm": (IN_TRAINING, wrappers.gradient_norm),
    "_get_grad_norm": (IN_TRAINING, wrappers.gradient_norm),
    "_run_epoch": (IN_TRAINING, wrappers.run_epoch),
    "log": (IN_TRAINING, wrappers.log),
    "_save_checkpoint": (IN_TRAINING, wrappers.save_checkpoint),  # and within it, the model's save_pretrained
    "_load_optimizer_and_scheduler": (IN_TRAINING, wrappers.load_optimizer),
    "_load_best_model": (IN_TRAINING, wrappers.load_best_model),
}


def _stock(owner: Any, name: str) -> Callable[..., Any]:
    """Some are private, so a new release of Transformers may have dropped one."""
    if not hasattr(owner, name):
        raise ImportError(
            f"hf-emonavi does not support transformers {transformers.__version__}: Trainer has no {name}."
        )
    return getattr(owner, name)


def _bound(trainer: Trainer, when: str) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    for path, (applies, wrapper) in PATCHES.items():
        if applies == when:
            inner, _, name = path.rpartition(".")
            owner = getattr(trainer, inner) if inner else trainer
            stock = _stock(owner, name)
            yield owner, name, functools.wraps(stock)(functools.partial(wrapper, stock, trainer))


def _for_the_class(name: str, wrapper: Callable[..., Any]) -> Any:
    stock = _stock(Trainer, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return staticmethod(wrapped) if isinstance(vars(Trainer).get(name), staticmethod) else wrapped


def wrap_trainer() -> None:
    if not getattr(Trainer, _WRAPPED, False):
        for name, (applies, wrapper) in PATCHES.items():
            if applies == ON_IMPORT:
                setattr(Trainer, name, _for_the_class(name, wrapper))
        setattr(Trainer, _WRAPPED, True)
