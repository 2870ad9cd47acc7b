"""Decide a run's batch and length, and when it evaluates and saves."""

import logging
import math
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from datasets import Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import SaveStrategy

from hf_emonavi.data.batches import shared_opening
from hf_emonavi.data.corpus import Corpus
from hf_emonavi.data.examples import column, take
from hf_emonavi.data.split import FEWEST, Split, in_proportion
from hf_emonavi.errors import UserError
from hf_emonavi.trainer import is_emonavi, resolve
from hf_emonavi.trainer.settings import parse_optim_args

logger = logging.getLogger(__name__)

MAX_EPOCHS = 20
# Between two evaluations, training reads at least this many times the tokens that one evaluation reads. A token costs
# about half as much to evaluate as to train on with LoRA, and a third with full weights.
TRAINING_PER_EVALUATION = 6
GENERATING = 4  # An evaluation that generates its answers costs this many times as much.
THINNING = 0.2  # Nor is the gap less than this share of the run so far.
FIRST_EVALUATION = 8  # On rows of the user's, which may be so unlike the others that the best weights come early.
GUARDING_BATCHES = 3  # Of validation rows, in a run of so many steps.
NEVER = sys.maxsize
BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps")
BATCH_PER_ROOT = 1.25  # The tokens of an automatic batch, over the square root of those of an epoch.
BATCH_UNIT, LARGEST_BATCH = 8, 256  # In rows. A multiple of 8 divides among 1, 2, 4 or 8 processes.
SORTED_STEPS = 8  # Where rows are padded, so many automatic batches at a time are made of rows of like length.


@dataclass(frozen=True)
class Schedule:
    epoch_steps: int
    max_steps: int
    open_ended: bool  # The user gave no length, so max_steps is a ceiling.
    stopped_by: Literal["validator", "optimizer"] | None
    # The weights that become the result. "guarded" is the last, unless they are clearly worse than the best.
    keeps: Literal["best", "guarded", "last"]
    validation_rows: list[int]  # Among the held-out examples. The others are scored only before and after.
    evaluations: Container[int]  # The steps after which they are evaluated. No clock counts, so a resumed run agrees.


def rows_per_step(args: TrainingArguments) -> int:
    return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size)


def automatic_batch(train: Dataset) -> int:
    """Rows per step. The batch that costs no quality grows as the square root of the data, counted in tokens."""
    sample = take(train, range(0, len(train), math.ceil(len(train) / 64))).to_list()
    length = max(1, column(train, "length").mean() - shared_opening(sample))  # What all rows share teaches nothing.
    tokens = BATCH_PER_ROOT * math.sqrt(len(train) * length)
    return min(max(1, round(tokens / length / BATCH_UNIT)) * BATCH_UNIT, LARGEST_BATCH)


def settle_batch(
    args: TrainingArguments, given: dict[str, Any], begun: dict[str, int], train: Dataset, packs: bool
) -> dict[str, int]:
    """Write the batch into `args`, and return it for the run's record. `packs` says that the task pads no rows.

    A run keeps the rows per step that it began with, and so its place in the data, on any number of processes.
    """
    typed = [key for key in BATCH_KEYS if key in given]
    if begun:
        if rows_per_step(args) != begun["rows_per_step"] and any(given[key] != begun[key] for key in typed):
            flags = " ".join(f"--{key} {begun[key]}" for key in BATCH_KEYS)
            raise UserError(
                f"This run takes {begun['rows_per_step']} rows per step, and this command {rows_per_step(args)}. "
                f"Continue it with {flags}, or choose another --output_dir."
            )
        _share_out(args, begun["rows_per_step"])
        if rows_per_step(args) != begun["rows_per_step"]:
            logger.warning(
                "%d rows per step do not divide among %d processes. Going on with %d, so some rows of this epoch are "
                "repeated or skipped.",
                *(begun["rows_per_step"], args.world_size, rows_per_step(args)),
            )
        return begun
    if not typed:
        _share_out(args, automatic_batch(train))
    batch = {key: getattr(args, key) for key in BATCH_KEYS} | {"rows_per_step": rows_per_step(args)}
    # Sorting a whole epoch would give the same batches each time.
    steps = min(SORTED_STEPS, len(train) // rows_per_step(args) // 4)
    return batch | (
        {} if typed or packs or steps < 2 or "train_sampling_strategy" in given else {"sorted_steps": steps}
    )


def _share_out(args: TrainingArguments, rows: int) -> None:
    if rows_per_step(args) != rows:
        share = max(1, round(rows / args.world_size))
        args.gradient_accumulation_steps = math.gcd(share, args.gradient_accumulation_steps)
        args.per_device_train_batch_size = share // args.gradient_accumulation_steps


def plan_schedule(
    args: TrainingArguments,
    given: dict[str, Any],
    corpus: Corpus,
    split: Split,
    *,
    batch_rows: int,
    validation_size: int | None,
    own_held_out: bool,
    generates: bool,
) -> Schedule:
    """Also writes the length, and the steps between checkpoints, into `args`.

    `batch_rows` and `validation_size` are those that the run began with. `own_held_out` says that the user gave the
    held-out rows, and `generates` that evaluating them generates their answers.
    """
    whole = math.floor if args.dataloader_drop_last else math.ceil
    batches = whole(len(corpus.train) / (args.per_device_train_batch_size * args.world_size))
    epoch_steps = max(1, math.ceil(batches / args.gradient_accumulation_steps))
    options = resolve(args).options if is_emonavi(args.optim) else None
    open_ended = args.max_steps < 0 and "num_train_epochs" not in given
    stops = options is not None and parse_optim_args(args.optim_args).get("auto_stop", open_ended)
    if open_ended and stops:
        args.num_train_epochs = MAX_EPOCHS
    max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch_steps)
    _save_by_steps(args, epoch_steps)

    evaluates, wants_best = given.get("eval_strategy") != "no", given.get("load_best_model_at_end")
    keeps: Any = "last"
    if evaluates and (wants_best or (wants_best is None and (open_ended or stops))):
        keeps = "best"
    elif evaluates and wants_best is None and options is not None and options.lr is None:
        keeps = "guarded"
    by_validator = evaluates and options is not None and options.stop_rule != "paper"
    stopped_by: Any = ("validator" if by_validator else "optimizer") if stops else None

    interval = epoch_steps if given.get("eval_strategy") == "epoch" else given.get("eval_steps")
    if validation_size is None:
        asked = interval or given.get("eval_on_start")
        validation_size = len(corpus.held_out) if asked else max(FEWEST, round(1.5 * split.size(len(corpus.train))))
        if keeps != "best" and not asked and args.max_steps > 0:
            validation_size = min(validation_size, GUARDING_BATCHES * batch_rows)
    rows = _sample(corpus, validation_size, split)
    evaluations: Container[int] = ()
    if evaluates and interval:
        interval = math.ceil(interval * max_steps if interval < 1 else interval)
        evaluations = range(0, NEVER, interval)
    elif evaluates and (keeps != "last" or stops or "eval_strategy" in given):
        cost = column(corpus.held_out, "length")[rows].sum() / (batch_rows * column(corpus.train, "length").mean())
        gap = math.ceil(TRAINING_PER_EVALUATION * cost * (GENERATING if generates else 1))
        evaluations = frozenset(evaluation_steps(gap, FIRST_EVALUATION if own_held_out else gap, max_steps))
    return Schedule(epoch_steps, max_steps, open_ended, stopped_by, keeps, rows, evaluations)


def evaluation_steps(gap: int, first: int, last: int) -> Iterator[int]:
    """The gaps double from `first` up to `gap`, and later grow with the run."""
    step = min(first, gap)
    while step <= last:
        yield step
        step += max(min(step, gap), int(THINNING * step))


def _sample(corpus: Corpus, size: int, split: Split) -> list[int]:
    order = np.random.RandomState(0).permutation(len(corpus.held_out))
    if split.stratified:
        order = order[in_proportion(column(corpus.held_out, "stratum")[order])]
    return sorted(order[:size].tolist())


def _save_by_steps(args: TrainingArguments, epoch_steps: int) -> None:
    """What Trainer does at the end of an epoch, it also does when interrupted, and skips when resumed."""
    if args.save_strategy != SaveStrategy.NO:
        args.save_steps = {"epoch": epoch_steps, "steps": args.save_steps}.get(args.save_strategy.value, NEVER)
        args.save_strategy = SaveStrategy.STEPS
