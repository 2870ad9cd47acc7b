"""What a Trainer does differently with EmoNAVI, and the Trainer that needs no flag."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer
from transformers.training_args import OptimizerNames

from hf_emonavi.engines.choice import engine_of
from hf_emonavi.substitution import substituted
from hf_emonavi.trainer import card
from hf_emonavi.trainer.bridge import card_section, find_optimizer, is_emonavi, settings_of, wants_emonavi
from hf_emonavi.trainer.callback import EmoNaviCallback
from hf_emonavi.trainer.settings import Settings, as_arguments


class WithEmoNavi(Trainer):
    """With another optimizer, it trains as Trainer does."""

    _emonavi: EmoNaviCallback | None = None  # Of the latest train(), if that had EmoNAVI.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Not train() itself, which goes on to change the arguments for each trial of a search."""
        self._emonavi = None
        with contextlib.ExitStack() as stack:
            if wants_emonavi(self):
                stack.enter_context(self._with_emonavi(resuming=kwargs.get("resume_from_checkpoint") is not None))
            stack.enter_context(engine_of(self).training(self, emonavi=self._emonavi is not None))
            return super()._inner_training_loop(*args, **kwargs)

    @contextlib.contextmanager
    def _with_emonavi(self, resuming: bool) -> Iterator[None]:
        settings = self._emonavi_settings()
        engine_of(self).check_optimizer(self, settings.options)
        if (used := find_optimizer(self)) and used.control.steps:
            # Go on from what the user sees as the result: the checkpoint just loaded, or else the average.
            used.holds_average |= resuming
            used.restart()
        self._emonavi = callback = EmoNaviCallback(self, settings)
        schedule = {
            name: value for name, value in as_arguments(self.args, settings).items() if name == "lr_scheduler_type"
        }
        self.add_callback(callback)
        try:
            with substituted(vars(self.args), schedule), self._losses_to_emonavi(callback):
                yield
        except BaseException:
            callback.on_interruption()
            raise
        finally:
            self.remove_callback(callback)

    def _emonavi_settings(self) -> Settings:
        return settings_of(self)

    def _losses_to_emonavi(self, callback: EmoNaviCallback) -> contextlib.AbstractContextManager[None]:
        """What training_step returns comes too late for an engine that steps within the backward pass."""
        stock = self.accelerator.backward

        def backward(loss: Tensor, **kwargs: Any) -> Any:
            callback.add_loss(loss)
            return stock(loss, **kwargs)

        return substituted(vars(self.accelerator), {"backward": backward})

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        # Trainer takes a step before it looks at this flag, even when it resumes a run that was over.
        return None if self.control.should_training_stop else super()._run_epoch(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        if self._emonavi:
            self._emonavi.labels = labels
        return batches, labels

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return self._emonavi.gradient_norm() if self._emonavi else super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        return self._emonavi.gradient_norm() if self._emonavi else super()._get_grad_norm(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        # Before Trainer's own method, which copies the entry to the history before any callback sees it.
        if self.is_in_train and (optimizer := find_optimizer(self)):
            telemetry = {f"emo/{name}": value for name, value in optimizer.telemetry().items()}
            if "loss" in logs:
                logs.update(telemetry, learning_rate=telemetry["emo/step_size"])
            elif "train_loss" in logs:
                logs.update({name: telemetry[name] for name in ("emo/settled", "emo/skipped")})
        return super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self._emonavi:
            return super().evaluation_loop(*args, **kwargs)
        self._emonavi.show_result()
        with same_random_numbers(self.args.device, self.is_in_train):  # A data loader draws one.
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        # Checkpoints come through here too, and their optimizer file, written next, then holds the live weights.
        if self._emonavi:
            self._emonavi.show_result()
        return super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Some models, such as Pythia and Mixtral, rename tensors as they are saved, and Trainer would then resume,
        or load the best model, with those tensors left out."""
        own_names = {}
        if isinstance(self.model, PreTrainedModel):
            own_names["save_pretrained"] = functools.partial(self.model.save_pretrained, save_original_format=False)
        with substituted(vars(self.model), own_names):
            return super()._save_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> Any:
        if checkpoint and (optimizer := find_optimizer(self)):
            engine_of(self).before_loading(optimizer, Path(checkpoint))
        return super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        if (optimizer := find_optimizer(self)) is None:
            super()._load_best_model()
            return
        optimizer.eval()
        control = optimizer.control
        super()._load_best_model()
        # An engine may load that checkpoint's optimizer too, which knows nothing of how the run ended.
        optimizer.control = dataclasses.replace(optimizer.control, stop=control.stop, skips=control.skips)

    def create_model_card(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._emonavi and (optimizer := find_optimizer(self))):
            return super().create_model_card(*args, **kwargs)
        used = as_arguments(self.args, dataclasses.replace(self._emonavi.settings, options=optimizer.options))
        used["learning_rate"] = "automatic" if optimizer.options.lr is None else optimizer.options.lr
        with substituted(vars(self.args), used):
            result = super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            card.append(self.args.output_dir, card_section(self))
        return result


def same_random_numbers(device: torch.device, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Whatever is drawn within this changes the dropout of no later step."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], enabled, device_type=device.type)


class EmoNaviTrainer(WithEmoNavi):
    """A `Trainer` whose optimizer is EmoNAVI. It takes Trainer's arguments, and trains as `optim="emonavi"` does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given: Any = vars(self)["args"]
        if is_emonavi(given.optim):
            return
        if given.optim != next(field.default for field in dataclasses.fields(given) if field.name == "optim"):
            warnings.warn(
                f"EmoNaviTrainer uses EmoNAVI, not optim={OptimizerNames(given.optim).value!r}.", stacklevel=2
            )
        self.args = copy.copy(given)  # the caller may use theirs again, with another trainer
        self.args.optim = OptimizerNames("emonavi")
