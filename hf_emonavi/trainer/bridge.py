"""Connects one Trainer to its EmoNavi: the loss goes in; telemetry and the averaged weights come out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, Trainer

from hf_emonavi.control.options import build
from hf_emonavi.optim import EmoNavi
from hf_emonavi.registration import member_of
from hf_emonavi.trainer import card, layouts
from hf_emonavi.trainer.callback import EmoNaviCallback
from hf_emonavi.trainer.settings import Settings, as_arguments, resolve, substituted

Method = Callable[..., Any]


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
        if not hasattr(trainer, "_emonavi"):
            _wrap_for_good(trainer)
        trainer._emonavi = callback
        schedule = {
            name: value for name, value in as_arguments(trainer.args, settings).items() if name == "lr_scheduler_type"
        }
        stack.enter_context(substituted(vars(trainer.args), schedule))
        stack.enter_context(substituted(vars(trainer.accelerator), {"backward": callback.wrap_backward()}))
        in_training = {
            "_clip_grad_norm": lambda stock, model: callback.gradient_norm(),
            "_get_grad_norm": lambda stock, model, grad_norm=None: callback.gradient_norm(),
            # Trainer takes a step before it looks at this flag, even when it resumes a run that was over.
            "_run_epoch": lambda stock, *a, **k: None if trainer.control.should_training_stop else stock(*a, **k),
            "get_batch_samples": callback.count_labels,
            "_save_checkpoint": functools.partial(_save_checkpoint, trainer),
            "_load_best_model": functools.partial(_load_best_model, trainer),
            "log": functools.partial(_log, trainer),
        }
        stack.enter_context(substituted(vars(trainer), _wrapped(trainer, in_training)))
        trainer.add_callback(callback)
        stack.callback(trainer.remove_callback, callback)
        yield


def _wrap_for_good(trainer: Trainer) -> None:
    wrappers = {"evaluation_loop": _evaluation_loop, "save_model": _save_model, "create_model_card": _create_model_card}
    vars(trainer).update(_wrapped(trainer, {name: functools.partial(f, trainer) for name, f in wrappers.items()}))


def _wrapped(trainer: Trainer, wrappers: dict[str, Any]) -> dict[str, Method]:
    """Each wrapper, bound to the method of its name as its first argument."""
    stock = {name: method(trainer, name) for name in wrappers}
    return {name: functools.wraps(stock[name])(functools.partial(f, stock[name])) for name, f in wrappers.items()}


def method(trainer: Trainer | type[Trainer], name: str) -> Method:
    """A method that we wrap. Some are private, so a new release of Transformers may have dropped it."""
    if not hasattr(trainer, name):
        raise ImportError(
            f"hf-emonavi does not support transformers {transformers.__version__}: Trainer has no {name}."
        )
    return getattr(trainer, name)


def _log(trainer: Trainer, stock: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    # Before Trainer's own method, which copies the entry to the history before any callback sees it.
    if optimizer := find_optimizer(trainer):
        telemetry = {f"emo/{name}": value for name, value in optimizer.telemetry().items()}
        if "loss" in logs:
            logs.update(telemetry, learning_rate=telemetry["emo/step_size"])
        elif "train_loss" in logs:
            logs.update({name: telemetry[name] for name in ("emo/settled", "emo/skipped")})
    return stock(logs, *args, **kwargs)


def _evaluation_loop(trainer: Trainer, stock: Method, *args: Any, **kwargs: Any) -> Any:
    optimizer, device = find_optimizer(trainer), trainer.args.device
    if optimizer is None:
        return stock(*args, **kwargs)
    optimizer.eval()
    # A data loader draws from the global generator, which would change the dropout of every later step.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], trainer.is_in_train, device_type=device.type):
        return stock(*args, **kwargs)


def _save_model(trainer: Trainer, stock: Method, *args: Any, **kwargs: Any) -> Any:
    # Checkpoints come through here too, and their optimizer file, written next, then holds the live weights.
    if optimizer := find_optimizer(trainer):
        optimizer.eval()
    return stock(*args, **kwargs)


def own_tensor_names(model: Any) -> contextlib.AbstractContextManager[None]:
    """For saving a checkpoint. Some models, such as Pythia and Mixtral, rename tensors as they are saved, and
    Trainer would then resume, or load the best model, with those tensors left out."""
    if not isinstance(model, PreTrainedModel):
        return contextlib.nullcontext()
    save = functools.partial(model.save_pretrained, save_original_format=False)
    return substituted(vars(model), {"save_pretrained": save})


def _save_checkpoint(trainer: Trainer, stock: Method, *args: Any, **kwargs: Any) -> Any:
    with own_tensor_names(trainer.model):
        return stock(*args, **kwargs)


def _load_best_model(trainer: Trainer, stock: Method) -> None:
    optimizer = trainer._emonavi.optimizer
    optimizer.eval()
    control = optimizer.control
    stock()
    # DeepSpeed loads that checkpoint's optimizer too, which knows nothing of how the run ended.
    optimizer.control = replace(optimizer.control, stop=control.stop, skips=control.skips)


def _create_model_card(trainer: Trainer, stock: Method, *args: Any, **kwargs: Any) -> Any:
    optimizer = find_optimizer(trainer)
    if optimizer is None:
        return stock(*args, **kwargs)
    used = as_arguments(trainer.args, replace(trainer._emonavi.settings, options=optimizer.options))
    used["learning_rate"] = "automatic" if optimizer.options.lr is None else optimizer.options.lr
    with substituted(vars(trainer.args), used):
        result = stock(*args, **kwargs)
    if trainer.is_world_process_zero():
        card.append(trainer.args.output_dir, card_section(trainer))
    return result
