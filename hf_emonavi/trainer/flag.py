"""`optim="emonavi"`: the changes that importing the package makes to the Trainer class."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any

from transformers import Trainer, TrainingArguments

from hf_emonavi.optim import CLASSES, EmoNavi
from hf_emonavi.trainer import bridge, head, settings

_WRAPPED = "_emonavi_wrapped"


def wrap_trainer() -> None:
    """Wrap three of Trainer's methods. With any other optimizer they only pass the call on."""
    if getattr(Trainer, _WRAPPED, False):
        return
    stock_lookup = bridge.method(Trainer, "get_optimizer_cls_and_kwargs")
    stock_create = bridge.method(Trainer, "create_optimizer")
    # Not train() itself, which goes on to change the arguments for each trial of a search.
    stock_loop = bridge.method(Trainer, "_inner_training_loop")

    @functools.wraps(stock_lookup)
    def get_optimizer_cls_and_kwargs(args: TrainingArguments, *rest: Any, **named: Any) -> Any:
        if bridge.is_emonavi(args.optim):
            options = asdict(settings.resolve(args).options)
            return CLASSES[options.pop("member")], options
        return stock_lookup(args, *rest, **named)

    @functools.wraps(stock_create)
    def create_optimizer(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None or not bridge.wants_emonavi(self):
            return stock_create(self, *args, **kwargs)
        # Trainer takes each group's decay from the arguments, whatever the optimizer's options say.
        decay = settings.resolve(self.args).options.weight_decay
        with settings.substituted(vars(self.args), {"weight_decay": decay}):
            optimizer = stock_create(self, *args, **kwargs)
        if isinstance(optimizer, EmoNavi):
            head.split_off(optimizer, self.model)
            if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
                optimizer.find_lora(self.model.named_parameters())
            optimizer.engine.loads_weights_last = self.is_deepspeed_enabled
        return optimizer

    @functools.wraps(stock_loop)
    def training_loop(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if not bridge.wants_emonavi(self):
            return stock_loop(self, *args, **kwargs)
        with bridge.training(self, resuming=kwargs.get("resume_from_checkpoint") is not None):
            return stock_loop(self, *args, **kwargs)

    Trainer.get_optimizer_cls_and_kwargs = staticmethod(get_optimizer_cls_and_kwargs)
    Trainer.create_optimizer = create_optimizer
    Trainer._inner_training_loop = training_loop
    setattr(Trainer, _WRAPPED, True)
