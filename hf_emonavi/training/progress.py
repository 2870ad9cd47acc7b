"""What a run shows while it trains, and the clock that ends it."""

import logging
import sys
import time
from typing import Any

import torch
from tqdm import tqdm  # type: ignore[import-untyped]
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerControl, TrainerState

from hf_emonavi import console
from hf_emonavi.data.tokens import column
from hf_emonavi.runs.card import shown_name
from hf_emonavi.training.job import Job

logger = logging.getLogger(__name__)

SECONDS_PER_LINE = 20  # In a log file, between two lines that have no new held-out loss.
BAR = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {elapsed} gone, {remaining} {desc}"


def show_plan(job: Job, model: Any, engine: str) -> None:
    args, corpus = job.args, job.corpus
    sizes = [(getattr(param, "ds_numel", param.numel()), param.requires_grad) for param in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    tokens = int(column(corpus.train, "length").sum())
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type.upper()
    precision = {"no": str(model.dtype).removeprefix("torch.")}.get(args.mixed_precision, args.mixed_precision)
    processes = (
        "one process"
        if args.world_size == 1
        else engine.replace("one process or DDP", f"DDP on {args.world_size} processes")
    )
    rows = [
        ("Model", f"{shown_name(job.base.origin)}: training {_size(trained)} of {_size(total)} weights ({job.recipe})"),
        ("Task", job.task.title + (f", {len(corpus.labels)} labels" if len(corpus.labels) > 1 else "")),
        ("Data", f"{len(corpus.train):,} examples with {tokens:,} tokens, and {len(corpus.held_out):,} held out"),
        ("Device", f"{device}, {precision}, {processes}"),
    ]
    logger.info("\n%s\n", console.table(rows))


def _size(count: int) -> str:
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if count >= pair[0])
    return f"{count / unit:.3g}{letter}"


class Progress(TrainerCallback):
    """One bar, or plain lines if nobody is watching. With `ceiling`, the run may well stop before its last step."""

    def __init__(self, ceiling: bool, bar: bool) -> None:
        self._left, self._wants_bar = "left at most" if ceiling else "left", bar
        self._bar: Any = None
        self._losses: dict[str, str] = {}

    def replace_stock(self, trainer: Any) -> None:
        for callback in list(trainer.callback_handler.callbacks):
            if (
                isinstance(callback, PrinterCallback | ProgressCallback)
                or "NotebookProgress" in type(callback).__name__
            ):
                trainer.remove_callback(callback)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first, self._began, self._said = state.global_step, time.monotonic(), time.monotonic()
        self._running = True
        if (
            self._wants_bar
            and state.is_world_process_zero
            and console.is_watched()
            and logger.isEnabledFor(logging.INFO)
        ):
            settings = {"bar_format": BAR, "dynamic_ncols": True, "smoothing": 0, "file": sys.stderr}
            self._bar = tqdm(total=state.max_steps, initial=state.global_step, desc=self._left, **settings)

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == self._first:  # Measuring the base says nothing of the time left.
            self._began = time.monotonic()
            if self._bar is not None:
                self._bar.start_t = time.time()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        new = {name: f"{logs[key]:.4f}" for key, name in (("loss", "loss"), ("eval_loss", "held-out")) if key in logs}
        if not new or not self._running:
            return
        if self._bar is None:  # A line repeats no old figure as new.
            self._losses.pop("held-out", None)
        self._losses |= new
        losses, now = ", ".join(" ".join(pair) for pair in sorted(self._losses.items(), reverse=True)), time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(losses)
        elif "held-out" in new or now - self._said >= SECONDS_PER_LINE:
            done, self._said = state.global_step - self._first, now
            left = (now - self._began) * (state.max_steps - state.global_step) / max(1, done)
            wait = f", {tqdm.format_interval(left)} {self._left}" if done else ""
            logger.info("Step %d/%d: %s%s", state.global_step, state.max_steps, losses, wait)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._running = False
        if self._bar is not None:
            self._bar.close()


class TimeLimit(TrainerCallback):
    """Ends the run after the step in which any process passes the deadline, with a checkpoint to go on from."""

    _now = staticmethod(time.monotonic)

    def __init__(self, deadline: float, accelerator: Any) -> None:
        self._deadline, self._accelerator = deadline, accelerator
        self.reached = False

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        late = torch.tensor(float(self._now() >= self._deadline), device=args.device)
        if self._accelerator.reduce(late, "sum") > 0 and not control.should_training_stop:
            self.reached = control.should_training_stop = control.should_save = True
