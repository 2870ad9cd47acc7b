"""What happens at each point of Trainer's loop: one loss per update, bad steps, and the stop."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_emonavi.control.controller import BAD_GRADIENT, ZERO_LOSS
from hf_emonavi.engines.choice import engine_of
from hf_emonavi.optim import EmoNavi, groups
from hf_emonavi.trainer import card, roles
from hf_emonavi.trainer.bridge import find_optimizer
from hf_emonavi.trainer.settings import Settings

MAX_SKIPS_IN_A_ROW = 20  # fp16 may need 16 halvings to find its first loss scale

logger = logging.getLogger("hf_emonavi")


class TrainingFailed(RuntimeError):
    """Step after step had to be left out."""


class EmoNaviCallback(TrainerCallback):
    """Added for the length of one `train()`. All that must survive a resume is in the optimizer, not here."""

    optimizer: EmoNavi

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.trainer, self.settings, self._engine = trainer, settings, engine_of(trainer)
        self.schedule = "none"
        self.stopped = False
        self._loss: Tensor | None = None
        self._norm: float | Tensor | None = None
        self._updates = 0
        self._versions: list[int] | None = None
        self.labels: Tensor | int | None = None  # the number in this update's batches

    def add_loss(self, loss: Tensor) -> None:
        """Trainer has scaled each part already."""
        part = loss.detach().to(torch.promote_types(loss.dtype, torch.float32), copy=True).reshape(())
        self._loss = part if self._loss is None else self._loss + part

    def _bad_steps_in_a_row(self) -> int:
        control = self.optimizer.known
        # A loss such as the hinge really reaches 0, which is no trouble.
        fitted = control.skips.reason == ZERO_LOSS and control.steps and self.labels != 0
        return 0 if fitted else control.skips.in_a_row

    def _take_loss(self) -> Tensor:
        if self._loss is None:
            raise RuntimeError(
                "EmoNAVI got no loss for this update: the trainer's training_step did not call "
                "self.accelerator.backward(loss). Call that in place of loss.backward()."
            )
        return self._loss

    def gradient_norm(self) -> float | Tensor:
        """Stands in for Trainer's clipping: the optimizer measures the gradient here, and clips within its step."""
        if self._norm is None:
            self._norm = self._engine.measure(self.trainer, self.optimizer, self._take_loss)
        return self._norm

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        optimizer = find_optimizer(self.trainer)
        if optimizer is None:
            raise ValueError(
                "optim='emonavi' was asked for, but the trainer has another optimizer. "
                "Remove optimizers=, optimizer_cls_and_kwargs= or the override of create_optimizer."
            )
        self.optimizer = optimizer
        self._engine.connect(self.trainer, optimizer, self._take_loss)
        if not self._engine.holds_optimizer and not optimizer.control.steps:
            optimizer.find_lora(self.trainer.model.named_parameters())
            if body := roles.pretrained_in_proportion(self.trainer.model):
                optimizer.pace_by_size(body)
        # Accelerate holds the scheduler back on an fp16 overflow only if the scaler does not call step().
        optimizer._step_supports_amp_scaling = False
        self._adopt_settings(resumed=state.global_step > 0)
        optimizer.observed = None

        chosen = (
            args.lr_scheduler_type if self.trainer._created_lr_scheduler else type(self.trainer.lr_scheduler).__name__
        )
        self.schedule = "none" if chosen == "constant" else str(getattr(chosen, "value", chosen))
        if state.is_world_process_zero:
            # As a warning, since a line at a lower level is not shown unless logging has been set up.
            rate, paths = card.describe_rate(optimizer), ", ".join(optimizer.paths())
            notes = self._direction(), self._advice(resumed=state.global_step > 0)
            logger.warning("EmoNAVI: %s; schedule: %s; path: %s%s.%s", rate, self.schedule, paths, *notes)
        self.stopped = self.settings.auto_stop and optimizer.should_stop
        if self.stopped or 0 < state.max_steps <= state.global_step:
            control.should_training_stop = True

    def _advice(self, resumed: bool) -> str:
        """A script that was written for AdamW mostly has a rate in it, which turns nearly all of the rule off."""
        options = self.optimizer.options
        pasted = options.lr == self.trainer.args.learning_rate and "lr=" not in (self.trainer.args.optim_args or "")
        if resumed or not pasted or options.signed_loss or options.signal != "scale_free":
            return ""
        return " Delete learning_rate to get the automatic rate: with a fixed one, EmoNAVI gains little over AdamW."

    def _direction(self) -> str:
        optimizer = self.optimizer
        if optimizer.uses_matrix_direction():
            return "; direction: matrix"
        wanted = any(groups.wants_matrix_direction(group, optimizer.options) for group in optimizer.param_groups)
        has_lora = any(groups.factor_named(name) for name, _ in self.trainer.model.named_parameters())
        cut = wanted and has_lora and self._engine.holds_optimizer
        return f"; direction: Adam's, since {self._engine.name} cuts across LoRA's matrices" if cut else ""

    def _adopt_settings(self, resumed: bool) -> None:
        asked, optimizer = self.settings.options, self.optimizer
        clip = (optimizer.options if resumed and asked.max_grad_norm == "auto" else asked).max_grad_norm
        optimizer.options = replace(optimizer.options, max_grad_norm=clip, signed_loss=asked.signed_loss)
        kept = [f"{name}={value}" for name, value in asdict(optimizer.options).items() if value != getattr(asked, name)]
        if resumed and kept and self.trainer.is_world_process_zero():
            logger.warning("EmoNAVI keeps the checkpoint's %s, in place of what was given now.", ", ".join(kept))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._loss = self._norm = None
        self._updates = self._count_updates()
        self.optimizer.train()
        self.optimizer.set_epoch(int(state.epoch or 0))

    def _count_updates(self) -> int:
        known = self.optimizer.known
        return known.steps + known.skips.total + (self.optimizer.in_flight is not None)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._norm is None:
            raise RuntimeError("EmoNAVI was not shown this update's loss: the trainer does not run Trainer's own loop.")
        self._loss = self._norm = None
        self.optimizer.drop_observed()
        if self._count_updates() == self._updates:  # the engine dropped the update without asking
            self.optimizer.skip(BAD_GRADIENT)
        # On a GPU this step is still under way. Unless something is about to be kept, the steps before it will do.
        if control.should_save or control.should_training_stop or self.optimizer.known.skips.reason:
            self.optimizer.catch_up()
        in_a_row = self._bad_steps_in_a_row()
        # A short run must not end as a success either, when it spent most of its steps like this.
        if in_a_row >= MAX_SKIPS_IN_A_ROW or (
            state.global_step >= state.max_steps and 2 * in_a_row > state.global_step
        ):
            reason = self.optimizer.control.skips.reason
            raise TrainingFailed(
                f"Training failed: the last {in_a_row} steps were left out, because {reason}. "
                "They changed no weight, and the last good checkpoint was kept."
            )
        self._stop_if_settled(args, control)
        control.should_evaluate |= self.stopped and args.eval_strategy == "steps"  # the last model may be the best
        self._spare_good_checkpoints(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.optimizer.catch_up()
        self._spare_good_checkpoints(control)

    def _spare_good_checkpoints(self, control: TrainerControl) -> None:
        # The weights may be what is wrong, and a new checkpoint would rotate an older one away.
        if self._bad_steps_in_a_row() > 1:
            control.should_save = False

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        chosen = str(args.metric_for_best_model).removeprefix("eval_")
        loss = metrics.get(f"eval_{chosen}" if chosen.endswith("_loss") else "eval_loss")
        if loss is not None:
            self.optimizer.observe_held_out(loss)
            self._stop_if_settled(args, control)

    def _stop_if_settled(self, args: TrainingArguments, control: TrainerControl) -> None:
        if self.settings.auto_stop and self.optimizer.known.stop.reason and not self.stopped:
            self.stopped = control.should_training_stop = control.should_log = True
            control.should_save = control.should_save or args.save_strategy not in ("no", "best")
            if self.trainer.is_world_process_zero():
                logger.warning(
                    "EmoNAVI stops at step %d: %s.", self.trainer.state.global_step, self.optimizer.stop_reason
                )

    def on_interruption(self) -> None:
        """Leave the model as a finished run does, so that whatever the user then does to it is what gets saved."""
        if (optimizer := find_optimizer(self.trainer)) is None:
            return
        if self._engine.holds_optimizer:  # that would take a collective, which other processes may miss
            self._versions = [param._version for param in self.trainer.model.parameters()]
            return
        with contextlib.suppress(RuntimeError):  # the device itself may be what failed
            optimizer.eval()

    def show_result(self) -> None:
        """Have the model hold the averaged weights, unless the user has given it others since an interruption."""
        optimizer = find_optimizer(self.trainer)
        untouched = self._versions is None or self._versions == [p._version for p in self.trainer.model.parameters()]
        if optimizer and untouched:
            optimizer.eval()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        del self.optimizer._step_supports_amp_scaling
        self.optimizer.eval()
