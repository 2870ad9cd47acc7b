"""What a run shows while it trains."""

import logging
import sys
import time
from typing import Any

import torch
from tqdm import tqdm  # type: ignore[import-untyped]
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerControl, TrainerState

from hf_emonavi import console
from hf_emonavi.data.examples import column
from hf_emonavi.data.tokens import decoded_pieces
from hf_emonavi.runs.card import shown_name
from hf_emonavi.runs.evaluation import described
from hf_emonavi.training.job import Job
from hf_emonavi.training.schedule import Schedule, rows_per_step

logger = logging.getLogger(__name__)

SECONDS_PER_LINE = 20  # In a log file, between two lines that have no new held-out loss.
BAR = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {elapsed} gone, {desc}{remaining} left"
SHOWN_END = 60
# A run that stops by itself usually takes about this long. One that is past that goes on for a while longer.
LIKELY_EPOCHS, LIKELY_STEPS, OVERRUN = 3, 150, 1.3


def show_plan(job: Job, model: Any) -> None:
    args, corpus, schedule, labels = job.args, job.corpus, job.schedule, job.task.labels
    sizes = [(getattr(param, "ds_numel", param.numel()), param.requires_grad) for param in model.parameters()]
    total, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    tokens = int(column(corpus.train, "length").sum())
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type.upper()
    precision = {"no": str(model.dtype).removeprefix("torch.")}.get(args.mixed_precision, args.mixed_precision)
    length = f"{schedule.max_steps:,} steps" + (" at most, stopping automatically" if schedule.stopped_by else "")
    held_out = f"{len(corpus.held_out):,} held out"
    if schedule.evaluations and len(schedule.validation_rows) < len(corpus.held_out):
        held_out += f", of which {len(schedule.validation_rows):,} are evaluated during the run"
    rows = [
        ("Model", f"{shown_name(job.base.origin)}: training {_size(trained)} of {_size(total)} weights ({job.recipe})"),
        ("Task", job.task.title + (f", {len(labels)} labels" if len(labels) > 1 else "")),
        ("Data", f"{len(corpus.train):,} examples with {tokens:,} tokens, and {held_out}"),
        ("Example", _example(job)),
        ("Length", f"{length}; {rows_per_step(args)} rows a step, {schedule.epoch_steps:,} steps an epoch"),
        ("Device", f"{device}, {precision}, {job.engine.title}"),
    ]
    logger.info("\n%s\n", console.table(rows))


def _example(job: Job) -> str:
    """The end of one, as the model will see it. What is trained stands between ⟦ and ⟧."""
    ids, labels, notes = job.task.shown(job.corpus.train[0])[0]
    pieces = decoded_pieces(job.base.tokenizer, ids, labels)
    text = "".join(f"⟦{_ends(text)}⟧" if trained else _ends(text) for text, trained in list(pieces)[-2:])
    return (text + "".join(f" {name}: ⟦{_ends(value)}⟧" for name, value in notes.items())).replace("\n", "\\n")


def _ends(text: str) -> str:
    return text if len(text) <= 2 * SHOWN_END else f"{text[:SHOWN_END]}…{text[-SHOWN_END:]}"


def _size(count: int) -> str:
    unit, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if count >= pair[0])
    return f"{count / unit:.3g}{letter}"


def likely_end(step: int, schedule: Schedule) -> int:
    """The step at which the run will probably stop."""
    if not schedule.stopped_by:
        return schedule.max_steps
    usual = max(LIKELY_EPOCHS * schedule.epoch_steps, LIKELY_STEPS)
    return min(schedule.max_steps, round(max(usual, OVERRUN * step)))


class Progress(TrainerCallback):
    """One bar, or plain lines if nobody is watching."""

    def __init__(self, job: Job) -> None:
        self._schedule, self._wants_bar = job.schedule, not job.given.get("disable_tqdm")
        self._about = "about " if job.schedule.stopped_by else ""
        self._bar: Any = None
        self._first: int | None = None  # The step at which this command began to train.
        self._shown: dict[str, str] = {}

    def replace_stock(self, trainer: Any) -> None:
        for callback in list(trainer.callback_handler.callbacks):
            if (
                isinstance(callback, PrinterCallback | ProgressCallback)
                or "NotebookProgress" in type(callback).__name__
            ):
                trainer.remove_callback(callback)
        trainer.add_callback(self)

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._first is not None:
            return
        # Only now, as scoring the base says nothing of the time that is left.
        self._first, self._began, self._said = state.global_step, time.monotonic(), time.monotonic()
        if (
            self._wants_bar
            and state.is_world_process_zero
            and console.is_watched()
            and logger.isEnabledFor(logging.INFO)
        ):
            settings = {"bar_format": BAR, "dynamic_ncols": True, "smoothing": 0, "file": sys.stderr}
            total = likely_end(state.global_step, self._schedule)
            self._bar = tqdm(total=total, initial=state.global_step, desc=self._about, **settings)
        else:
            logger.info("Training from step %d.", state.global_step)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.total = likely_end(state.global_step, self._schedule)
            self._bar.set_postfix_str(self._figures(state), refresh=False)
            self._bar.update(state.global_step - self._bar.n)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        if self._first is None or not {"loss", "eval_loss"} & logs.keys():
            return
        if self._bar is None:  # A line repeats no old figure as new.
            self._shown.pop("held-out", None)
        if "loss" in logs:
            self._shown["loss"] = f"{logs['loss']:.4f}"
        if "eval_loss" in logs:
            others = {key[5:]: value for key, value in logs.items() if key.startswith("eval_")}
            others = {key: value for key, value in others.items() if key not in ("loss", "runtime")}
            others = {} if others == {"exact_match": 0} else others  # As it always is in open chat.
            self._shown["held-out"] = f"{logs['eval_loss']:.4f}" + "".join(
                f", {described(*one)}" for one in others.items()
            )
        now, step = time.monotonic(), state.global_step
        if self._bar is not None:
            self._bar.set_postfix_str(self._figures(state))
        elif "eval_loss" in logs or now - self._said >= SECONDS_PER_LINE:
            self._said, end = now, likely_end(step, self._schedule)
            left = tqdm.format_interval((now - self._began) * (end - step) / max(1, step - self._first))
            logger.info("Step %d/%s%d: %s, %s%s left", step, self._about, end, self._figures(state), self._about, left)

    def _figures(self, state: TrainerState) -> str:
        figures = (" ".join(pair) for pair in sorted(self._shown.items(), reverse=True))
        return ", ".join([f"epoch {state.epoch or 0:.1f}", *figures])

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first = None
        if self._bar is not None:
            self._bar.total = state.global_step
            self._bar.close()
