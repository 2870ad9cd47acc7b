"""What the wrapped methods do. `patches.py` says which method each stands in for, and when."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from hf_emonavi.engines import fsdp as sharded_state
from hf_emonavi.optim import CLASSES, EmoNavi
from hf_emonavi.trainer import card, head
from hf_emonavi.trainer.bridge import card_section, find_optimizer, is_emonavi, wants_emonavi
from hf_emonavi.trainer.settings import as_arguments, resolve, substituted

Method = Callable[..., Any]


def optimizer_class(stock: Method, args: TrainingArguments, *rest: Any, **named: Any) -> Any:
    if not is_emonavi(args.optim):
        return stock(args, *rest, **named)
    options = asdict(resolve(args).options)
    return CLASSES[options.pop("member")], options


def create_optimizer(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if trainer.optimizer is not None or not wants_emonavi(trainer):
        return stock(trainer, *args, **kwargs)
    # Trainer takes each group's decay from the arguments, whatever the optimizer's options say.
    with substituted(vars(trainer.args), {"weight_decay": resolve(trainer.args).options.weight_decay}):
        optimizer = stock(trainer, *args, **kwargs)
    if isinstance(optimizer, EmoNavi):
        head.split_off(optimizer, trainer.model)
        optimizer.engine.loads_weights_last = trainer.is_deepspeed_enabled
        if not trainer.is_deepspeed_enabled:
            optimizer.find_lora(trainer.model.named_parameters())
    return optimizer


def prepare(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Accelerate makes a unit of FSDP2 of the input and output embeddings, which fails where more modules share their
    weight, as in T5. If it finds none, the root's unit takes them all."""
    hidden = {}
    if trainer.is_fsdp_enabled:
        names = collections.Counter(param for _, param in trainer.model.named_parameters(remove_duplicate=False))
        if max(names.values()) > 2:
            hidden = dict.fromkeys(("get_input_embeddings", "get_output_embeddings"), lambda: None)
    with substituted(vars(trainer.model), hidden):
        return stock(*args, **kwargs)


def backward(stock: Method, trainer: Trainer, loss: Tensor, **kwargs: Any) -> Any:
    trainer._emonavi.add_loss(loss)
    return stock(loss, **kwargs)


def count_labels(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    batches, trainer._emonavi.labels = stock(*args, **kwargs)
    return batches, trainer._emonavi.labels


def gradient_norm(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> float | Tensor:
    return trainer._emonavi.gradient_norm()


def run_epoch(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    # Trainer takes a step before it looks at this flag, even when it resumes a run that was over.
    return None if trainer.control.should_training_stop else stock(*args, **kwargs)


def log(stock: Method, trainer: Trainer, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    # Before Trainer's own method, which copies the entry to the history before any callback sees it.
    if optimizer := find_optimizer(trainer):
        telemetry = {f"emo/{name}": value for name, value in optimizer.telemetry().items()}
        if "loss" in logs:
            logs.update(telemetry, learning_rate=telemetry["emo/step_size"])
        elif "train_loss" in logs:
            logs.update({name: telemetry[name] for name in ("emo/settled", "emo/skipped")})
    return stock(logs, *args, **kwargs)


def evaluation_loop(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    device = trainer.args.device
    if find_optimizer(trainer) is None:
        return stock(*args, **kwargs)
    trainer._emonavi.show_result()
    # A data loader draws from the global generator, which would change the dropout of every later step.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], trainer.is_in_train, device_type=device.type):
        return stock(*args, **kwargs)


def save_model(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    # Checkpoints come through here too, and their optimizer file, written next, then holds the live weights.
    if find_optimizer(trainer):
        trainer._emonavi.show_result()
    return stock(*args, **kwargs)


def own_tensor_names(model: Any) -> contextlib.AbstractContextManager[None]:
    """For saving a checkpoint. Some models, such as Pythia and Mixtral, rename tensors as they are saved, and
    Trainer would then resume, or load the best model, with those tensors left out."""
    if not isinstance(model, PreTrainedModel):
        return contextlib.nullcontext()
    save = functools.partial(model.save_pretrained, save_original_format=False)
    return substituted(vars(model), {"save_pretrained": save})


def save_checkpoint(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    with own_tensor_names(trainer.model):
        return stock(*args, **kwargs)


def load_optimizer(stock: Method, trainer: Trainer, checkpoint: str | None) -> Any:
    if checkpoint and trainer.is_fsdp_enabled and (optimizer := find_optimizer(trainer)):
        sharded_state.make_room(optimizer, Path(checkpoint))
    return stock(checkpoint)


def load_best_model(stock: Method, trainer: Trainer) -> None:
    optimizer = trainer._emonavi.optimizer
    optimizer.eval()
    control = optimizer.control
    stock()
    # DeepSpeed loads that checkpoint's optimizer too, which knows nothing of how the run ended.
    optimizer.control = replace(optimizer.control, stop=control.stop, skips=control.skips)


def create_model_card(stock: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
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
