"""Score a model on examples. A run's validator, its result and `emonavi eval` all do it here."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.examples import column
from hf_emonavi.data.tokens import Example
from hf_emonavi.engines import ranks
from hf_emonavi.engines.hardware import computing_in
from hf_emonavi.models.fused_lora import streamline_adapters
from hf_emonavi.models.generation import Decoding, complete
from hf_emonavi.runs.evaluation import Evaluation
from hf_emonavi.tasks.task import Task
from hf_emonavi.training.answers import Answers
from hf_emonavi.training.forward import Forward
from hf_emonavi.training.judges import JUDGES, Judge
from hf_emonavi.training.microbatches import MicroBatches
from hf_emonavi.training.scores import Ratio, Scores

PLANNED_ROWS = 128  # Each process shares this many at a time among micro-batches.
SAMPLE_TOKENS = {True: 256, False: 64}  # In an answer that is only to be read. An untrained model may never stop.


class Scored(NamedTuple):
    """One example."""

    loss: float
    units: int
    prediction: Any
    right: tuple[float, float]


@dataclass
class Scorer:
    """All processes call its methods, and share the work. A `sharded` model generates no answers."""

    task: Task
    tokenizer: PreTrainedTokenizerBase
    batches: MicroBatches
    autocast: Callable[[], Any] = contextlib.nullcontext
    judge: Judge | None = None
    sharded: bool = False

    @classmethod
    def of(
        cls, model: Any, task: Task, tokenizer: Any, judge: Judge | None, precision: str = "no", pack: bool = True
    ) -> "Scorer":
        """For a model that no Trainer holds."""
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        forward, autocast = Forward(model, pad, model.device), functools.partial(computing_in, precision, model.device)
        if pack:
            streamline_adapters(model, precision != "no", fuse=True)
            with autocast():
                forward.try_out(may_use_flash=False, sharded=False)
        return cls(task, tokenizer, MicroBatches(forward), autocast, judge)

    def rows(self, examples: Dataset) -> list[Scored]:
        self.batches.forward.model.eval()
        order = (-column(examples, "length")).argsort(kind="stable").tolist()  # So that little is padded.

        def score(own: Sequence[int]) -> list[Scored]:
            parts = (examples.__getitems__(own[at : at + PLANNED_ROWS]) for at in range(0, len(own), PLANNED_ROWS))
            return [scored for part in parts for scored in self._score(part)]

        found = dict(zip(order, ranks.shared(order, score), strict=True))
        return [found[at] for at in range(len(examples))]

    def _score(self, examples: Sequence[Example]) -> list[Scored]:
        task, forward, found = self.task, self.batches.forward, {}
        while True:
            try:
                for group in self.batches.plan(examples):
                    own = [examples[at] for at in group]
                    with torch.no_grad(), self.autocast(), forward.through(forward.model):
                        losses, predictions = task.score(forward, own)
                    for at, example, loss, prediction in zip(group, own, losses.tolist(), predictions, strict=True):
                        found[at] = Scored(loss, task.count(example), prediction, task.right(example, prediction))
                return [found[at] for at in range(len(examples))]
            except torch.OutOfMemoryError:
                pass  # Its traceback holds the activations until this clause ends.
            self.batches.shrink(examples)

    def predictions(self, examples: Dataset) -> list[Any]:
        return [row.prediction for row in self.rows(examples)]

    def evaluate(self, examples: Dataset, answers: int = 0, samples: bool = True, trained: bool = True) -> Evaluation:
        """Up to `answers` are generated to compare tool calls, and a few to be read. A metric judges every row."""
        task, rows = self.task, self.rows(examples)
        predictions = [row.prediction for row in rows]
        loss = Ratio([row.loss for row in rows], [row.units for row in rows])
        right = measure = Ratio([float(row.right[0]) for row in rows], [row.right[1] for row in rows])
        metrics = task.metrics(examples, predictions)
        if task.measure and any(right.counts):
            metrics.scores = {task.measure: right.mean} | metrics.scores
            if task.generates:
                metrics.counts[task.measure] = int(sum(right.counts))
        given = Answers(task, self.tokenizer, examples, predictions, self._generate)
        if self.judge:
            free = self.judge is JUDGES["exact"] and task.measure == "exact_match" and any(right.counts)
            measure = right if free else given.judged(self.judge)
            metrics.scores["metric"] = measure.mean if self.judge.higher_is_better else -measure.mean
        if answers and not (self.sharded and task.generates):
            if hits := [] if self.judge else given.right_calls(answers):
                metrics.scores["right_tool_calls"], metrics.counts["right_tool_calls"] = (
                    sum(hits) / len(hits),
                    len(hits),
                )
            metrics.samples = given.samples(answers, SAMPLE_TOKENS[trained], wrong_ones=trained) if samples else []
        scores = Scores(loss, measure if any(measure.counts) else None)
        return Evaluation(loss.mean, loss.margin, len(rows), metrics, scores)

    def _generate(self, prompts: Sequence[Sequence[int]], most_tokens: int) -> list[str]:
        model, decoding = self.batches.forward.model, Decoding(max_new_tokens=most_tokens)
        with self.autocast():
            return ranks.shared(prompts, lambda own: complete(model, self.tokenizer, own, decoding))
