"""The Trainer of the recipes: checkpoints that are whole or ignored, the best of them, and a clean stop."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_emonavi import EmoNaviTrainer
from hf_emonavi.engines import resharding
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.errors import UserError
from hf_emonavi.recipes import moments
from hf_emonavi.recipes.guiding import Guiding
from hf_emonavi.recipes.loss_trainer import LossTrainer
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.checkpoints import Checkpoint
from hf_emonavi.trainer import find_optimizer
from hf_emonavi.trainer.wrappers import own_tensor_names
from hf_emonavi.training.job import Job
from hf_emonavi.training.losses import RowScores
from hf_emonavi.training.schedule import Schedule
from hf_emonavi.training.signals import StopRequest

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:  # torch.save reports a full disk as a RuntimeError.
        free = shutil.disk_usage(path.parent).free
        shutil.rmtree(path, ignore_errors=True)
        raise UserError(
            f"Could not write {path}, with {free / 1e6:,.0f} MB of the disk free: {error}\n"
            "If the disk is full, make room. The same command then continues from the last whole checkpoint."
        ) from None


class RecipeTrainer(LossTrainer):
    """For any optimizer. `record` is stored with each checkpoint; `start` is the checkpoint to continue from."""

    def __init__(
        self, *, model: Any, job: Job, schedule: Schedule, record: dict[str, Any], start: Checkpoint | None
    ) -> None:
        args = job.args
        # Trainer would delete older checkpoints before this one is sealed, and count broken ones among those it keeps.
        self._keep, args.save_total_limit = args.save_total_limit, None
        args.eval_on_start = args.eval_on_start and start is None
        super().__init__(model=model, job=job, eval_dataset=schedule.watched)
        self._schedule, self._record, self._start, self._moments = schedule, record, start, job.stage.moments
        self._folder = Path(args.output_dir)
        by_age = self.is_deepspeed_enabled and moments.exist(self._moments)
        self._by_age = start.marker.get("by_age", False) if start else by_age
        self._guiding = schedule.guidance and Guiding(self, schedule.guidance, start)
        self.first_step = self._saved_step = start.step if start else 0

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if new and self._by_age:
            moments.group_by_age(self, self._moments)
        return optimizer

    def train_until_stopped(
        self, request: StopRequest, begin: Callable[[], None], baseline: TrainerCallback
    ) -> dict[str, float]:
        """Train, and return Trainer's metrics. Raises `Interrupted` once a requested stop is saved.

        The first process calls `begin` when the engine has accepted its settings, before anything is written.
        """
        self._flow = _Flow(request, lambda: on_first(begin), self._start, self._folder, len(self._schedule.watched))
        self.add_callback(self._flow)
        if self._moments and self._start is None:
            self.add_callback(moments.Restoring(self, self._moments))
        if self._guiding:
            self.add_callback(self._guiding)
        self.add_callback(baseline)  # After the guide, whose first look it takes over.
        try:
            with resharding.zero_on_any_number():
                metrics = dict(self.train(resume_from_checkpoint=self._start and str(self._start.path)).metrics)
        except ValueError as error:
            if self._flow.begun:
                raise
            raise UserError(f"Cannot start training: {error}") from None
        self.result_step = self._choose_result()
        return metrics

    def _choose_result(self) -> int:
        """Leave the result in the model, and return the step that it is from."""
        if self.args.load_best_model_at_end:
            return int(self.state.best_global_step or self.state.global_step)
        if self._guiding and self._job.given.get("load_best_model_at_end", True):
            return self._guiding.finish(lowest=self._schedule.keep_best)
        return int(self.state.global_step)

    def stop_reason(self) -> str | None:
        """Why the automatic stop has ended the run, if it has."""
        optimizer = find_optimizer(self)
        return optimizer.stop_reason if self._schedule.auto_stop and optimizer and optimizer.should_stop else None

    def save_result(self, path: Path) -> None:
        """Save whole weights, however the engine shards its checkpoints."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        self.save_model(str(path))

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Leave no epoch to run if the checkpoint is the run's last: Trainer would take one more step."""
        epochs, *rest = super().set_initial_training_values(*args, **kwargs)
        return (0 if self.first_step >= self._schedule.max_steps else epochs, *rest)

    def score_held_out(self, step: int) -> RowScores:
        """All held-out rows, under the present weights, which are that step's. None is scored a second time.

        The watched rows are always scored apart, so that a resumed run, which has fewer looks, rounds alike.
        """
        watched, others = self._schedule.watched, self._schedule.unwatched
        scores = self.looks.get(step) or self.score(watched)
        return scores if others is None else scores + self.score(others)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        step = self.state.global_step
        if step == self._saved_step:  # Writing it again would leave no whole copy meanwhile.
            return
        path = checkpoints.checkpoint_path(self._folder, step)
        with writing(path), own_tensor_names(self.model):
            on_first(lambda: checkpoints.begin(path))
            super()._save_checkpoint(*args, **kwargs)
            progress: dict[str, Any] = {"step": step, "watched": len(self._schedule.watched), "by_age": self._by_age}
            if self._guiding:
                self._guiding.save(path)
                progress["guide"] = self._guiding.marker()
            on_first(lambda: checkpoints.seal(path, self._record | progress))
        self._saved_step = step
        best = self.state.best_model_checkpoint
        on_first(lambda: checkpoints.prune(self._folder, self._keep, [Path(best)] if best else []))
        if self._flow.signal:
            raise Interrupted(self._flow.signal, path)


class EmoNaviRecipeTrainer(RecipeTrainer, EmoNaviTrainer):
    """For EmoNAVI."""


class Interrupted(Exception):
    """A signal has stopped the run, and `checkpoint` holds all of it."""

    def __init__(self, signal: int, checkpoint: Path) -> None:
        super().__init__(signal, checkpoint)
        self.signal, self.checkpoint = signal, checkpoint


class _Flow(TrainerCallback):
    """Asks for a checkpoint on a signal and on a new best model."""

    def __init__(
        self, request: StopRequest, begin: Callable[[], None], start: Checkpoint | None, folder: Path, watched: int
    ) -> None:
        self._request, self._begin = request, begin
        self.begun = False
        self.signal = 0
        self._folders = [folder, start.path.parent] if start else []
        self._same_examples = start is None or start.marker["watched"] == watched

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._begin()
        self.begun = True
        state.compute_steps(args, state.max_steps)  # A resumed Trainer would keep the checkpoint's intervals.
        if not self._same_examples:  # Losses on other examples cannot be compared.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if state.best_global_step:
            # The state holds a path, which is stale if the folder has moved or the working directory is another.
            paths = [checkpoints.checkpoint_path(folder, state.best_global_step) for folder in self._folders]
            paths += [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
            best = next((str(path) for path in paths if not checkpoints.inspect(path).faults), None)
            state.best_model_checkpoint = best
            if best is None:
                logger.warning("%s held the best model, and is not whole. Choosing among later ones.", paths[0])
                state.best_metric = state.best_global_step = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.signal = self._request.agreed(args.device)
        if self.signal:
            control.should_save = True

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        best = float("inf") if state.best_metric is None else state.best_metric
        # The evaluation of `eval_on_start` is no candidate.
        if args.load_best_model_at_end and metrics.get("eval_loss", best) < best and state.global_step > 0:
            control.should_save = True
