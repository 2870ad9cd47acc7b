"""Decide how long a run may be, and when it evaluates and saves."""

import logging
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from hf_emonavi.data.corpus import Corpus
from hf_emonavi.data.split import FEWEST
from hf_emonavi.data.tokens import column, take
from hf_emonavi.trainer import guide, is_emonavi, resolve
from hf_emonavi.trainer.settings import parse_optim_args

logger = logging.getLogger(__name__)

MAX_EPOCHS = 20
# Between two evaluations, training reads this many times the tokens and the batches that one evaluation reads.
# A token costs about half as much to evaluate as to train on with LoRA, and a third with full weights.
TRAINING_PER_EVALUATION = 8
MIN_EVAL_STEPS = 10
TRAINED_PER_GUIDING_ROW = 32
NEVER = sys.maxsize


@dataclass(frozen=True)
class Guidance:
    """The held-out examples that guide EmoNAVI's rate."""

    rows: Dataset
    batches: float  # Their tokens, in training batches.
    alone: bool  # No other evaluation is scheduled, so these looks also stop the run and pick its result.


@dataclass(frozen=True)
class Schedule:
    """What a run aims for."""

    max_steps: int
    auto_stop: bool
    keep_best: bool
    open_ended: bool  # The user gave no length, so max_steps is a ceiling.
    watched: Dataset  # The held-out examples that are evaluated during training.
    unwatched: Dataset | None  # The others, which are scored only for the base and for the result.
    guidance: Guidance | None


def rows_per_step(args: TrainingArguments) -> int:
    return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size)


def evaluation_interval(train_lengths: NDArray[Any], watched_lengths: NDArray[Any], batch_rows: int) -> int:
    """Steps between evaluations. It counts tokens and batches, never seconds, so that a resumed run keeps it."""
    by_tokens = watched_lengths.sum() / (batch_rows * train_lengths.mean())
    by_batches = math.ceil(len(watched_lengths) / batch_rows)
    return max(MIN_EVAL_STEPS, math.ceil(TRAINING_PER_EVALUATION * max(by_tokens, by_batches)))


def by_length(examples: Dataset) -> Dataset:
    """Longest first, so that evaluation pads little."""
    return take(examples, np.argsort(-column(examples, "length"), kind="stable"))


def plan_schedule(
    args: TrainingArguments, given: dict[str, Any], corpus: Corpus, batch_rows: int, guided_by: int | None = None
) -> Schedule:
    """Write the length, and the steps between evaluations and between checkpoints, into `args`.

    `batch_rows` is the run's rows per step when it began, and `guided_by` the held-out rows that have guided it. All
    intervals become steps: what Trainer does at the end of an epoch, it also does when interrupted, and skips when
    resumed.
    """
    whole = math.floor if args.dataloader_drop_last else math.ceil
    batches = whole(len(corpus.train) / (args.per_device_train_batch_size * args.world_size))
    epoch_steps = max(1, math.ceil(batches / args.gradient_accumulation_steps))

    open_ended = args.max_steps < 0 and "num_train_epochs" not in given
    if is_emonavi(args.optim) and open_ended and "auto_stop" not in parse_optim_args(args.optim_args):
        args.optim_args = f"auto_stop=True, {args.optim_args or ''}"
    auto_stop = is_emonavi(args.optim) and resolve(args).auto_stop
    if open_ended and auto_stop:
        args.num_train_epochs = MAX_EPOCHS
    max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch_steps)

    evaluates = given.get("eval_strategy") != "no"
    keep_best = evaluates and given.get("load_best_model_at_end", open_ended or auto_stop)
    watched, asked = corpus.held_out, given.keys() & {"eval_strategy", "eval_steps"}
    alone = not (asked or given.get("eval_on_start"))
    guidance = _guidance(args, corpus, batch_rows, guided_by, alone) if evaluates else None
    if guidance and guidance.alone:
        watched, args.eval_steps = guidance.rows, None
    elif given.get("eval_strategy") == "epoch":
        args.eval_steps = epoch_steps
    elif not evaluates or not (keep_best or auto_stop or asked):
        args.eval_steps = None
    elif args.eval_steps is None:
        watched = _sample(corpus)
        args.eval_steps = evaluation_interval(column(corpus.train, "length"), column(watched, "length"), batch_rows)
    if args.eval_steps is not None:
        args.eval_strategy = IntervalStrategy.STEPS
        args.eval_steps = _steps(args.eval_steps, max_steps)
        # Until it has seen a held-out loss, the stop rule would go by the training loss.
        args.eval_on_start = given.get("eval_on_start", auto_stop)
    args.load_best_model_at_end = keep_best and args.eval_steps is not None
    if args.load_best_model_at_end:
        args.metric_for_best_model, args.greater_is_better = "eval_loss", False

    if args.save_strategy == SaveStrategy.EPOCH:
        args.save_steps = epoch_steps
    elif args.save_strategy != SaveStrategy.STEPS:
        args.save_steps = NEVER
    if keep_best or args.save_strategy != SaveStrategy.NO:
        args.save_strategy = SaveStrategy.STEPS

    if auto_stop:
        logger.info("Stopping automatically, after %s steps at most.", f"{max_steps:,}")
    elif open_ended:
        logger.info("Training for %g epochs, as only EmoNAVI's auto_stop stops by itself.", args.num_train_epochs)
    if args.eval_steps is not None:
        counts = len(watched), len(corpus.held_out), args.eval_steps
        logger.info("Evaluating %d of %d held-out examples every %d steps.", *counts)
    if guidance:
        logger.info("%d of %d held-out examples guide the rate.", len(guidance.rows), len(corpus.held_out))
    parts = np.split(_shuffled(corpus.held_out), [len(watched)])
    watched, unwatched = (by_length(take(corpus.held_out, part)) if len(part) else None for part in parts)
    return Schedule(max_steps, auto_stop, keep_best, open_ended, watched, unwatched, guidance)


def _guidance(
    args: TrainingArguments, corpus: Corpus, batch_rows: int, size: int | None, alone: bool
) -> Guidance | None:
    """The sample does not depend on the number of steps, so that an extended run equals a longer one."""
    options = resolve(args).options if is_emonavi(args.optim) else None
    if options is None or options.lr is not None or not (options.brake and options.average):
        return None
    if corpus.labels:  # A few rows hold no rare class, and would prefer the model that never finds it.
        return None
    by_epochs = len(corpus.train) // TRAINED_PER_GUIDING_ROW if args.max_steps < 0 else 0
    rows = _some(corpus.held_out, size or max(guide.rows_to_watch(batch_rows), by_epochs))
    batches = column(rows, "length").sum() / (batch_rows * column(corpus.train, "length").mean())
    return Guidance(by_length(rows), float(batches), alone)


def _steps(interval: float, max_steps: int) -> int:
    return math.ceil(interval * max_steps if interval < 1 else interval)


def _sample(corpus: Corpus) -> Dataset:
    """As many held-out examples as can be evaluated twice an epoch. Any rarer, and overfitting is seen too late."""
    size = max(FEWEST, len(corpus.train) // (2 * TRAINING_PER_EVALUATION))
    if len(corpus.held_out) <= 1.5 * size:  # A sample would save little.
        return corpus.held_out
    return _some(corpus.held_out, size)


def _some(examples: Dataset, size: int) -> Dataset:
    return take(examples, _shuffled(examples)[:size])


def _shuffled(examples: Dataset) -> NDArray[Any]:
    """Every sample is a beginning of this order."""
    return np.random.RandomState(0).permutation(len(examples))
