"""The one object that evaluates a run, keeps its best weights and says when to stop."""

import dataclasses
import functools
import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_emonavi.data.corpus import Corpus
from hf_emonavi.data.examples import take
from hf_emonavi.engines.ranks import on_first
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.evaluation import Evaluation
from hf_emonavi.runs.records import BEST, VALIDATION
from hf_emonavi.training import stopping
from hf_emonavi.training.answers import spread
from hf_emonavi.training.job import Job
from hf_emonavi.training.scores import Scores
from hf_emonavi.training.scoring import Scorer
from hf_emonavi.training.stopping import Point

TRAINING_SAMPLE = 32
IN_REACH = 0.2  # Below this exact match of written answers, as in open chat, the loss is the better guide.


@dataclass(frozen=True)
class Weights:
    """The weights of one step, which lie in a folder that stock libraries load."""

    step: int
    scores: Scores | None  # On the validation rows.
    final: Evaluation | None = None  # The result's, for a sharded model, which cannot be loaded again to be scored.


@dataclass
class Validation:
    """All that the validator knows. Each checkpoint has it."""

    before: Evaluation | None = None
    reference: list[float] | None = None  # See `Task.needs_reference`.
    history: list[Point] = field(default_factory=list)
    best: Weights | None = None
    stop_reason: str | None = None

    @classmethod
    def read(cls, checkpoint: Path) -> "Validation":
        stored = json.loads((checkpoint / VALIDATION).read_bytes())
        if best := stored["best"]:
            best = Weights(best["step"], Scores.read(best["scores"]), Evaluation.read(best["final"]))
        history = [Point(*point) for point in stored["history"]]
        return cls(Evaluation.read(stored["before"]), stored["reference"], history, best, stored["stop_reason"])

    def measure_start(self, job: Job, scorer: Scorer) -> None:
        """Take what is still missing from the model as it begins."""
        if job.task.needs_reference and self.reference is None:
            self.reference = [*scorer.predictions(job.corpus.train), *scorer.predictions(job.corpus.held_out)]
        if self.before is None:
            self.before = scorer.evaluate(self.corpus(job).held_out, job.options.eval_answers, trained=False)

    def corpus(self, job: Job) -> Corpus:
        return job.corpus.with_column("reference", self.reference) if self.reference else job.corpus


class Validator:
    """`save` writes the model's weights into a folder. Each step's that may be the result lie in `work`/step."""

    def __init__(self, job: Job, state: Validation, scorer: Scorer, work: Path, save: Callable[[Path], None]) -> None:
        self.job, self.state, self._scorer, self._work, self._save = job, state, scorer, work, save
        self._latest: tuple[int, Evaluation] | None = None
        self.corpus = state.corpus(job)

    def start(self) -> dict[str, float]:
        """Before a run's first step. Returns the entry for the log, as `evaluate` does."""
        self.state.measure_start(self.job, self._scorer)
        self.corpus = self.state.corpus(self.job)
        assert self.state.before and self.state.before.scores
        scores = self.state.before.scores.take(self.job.schedule.validation_rows)
        self.state.history.append(Point.of(0, self._deciding(scores)))
        return self._entry(scores)

    def is_due(self, step: int) -> bool:
        schedule = self.job.schedule
        return step in schedule.evaluations or (schedule.keeps == "best" and step == schedule.max_steps)

    def evaluate(self, step: int) -> dict[str, float]:
        """Score this step's weights, keep them if they are the best, and decide whether the run goes on."""
        state, schedule, scores = self.state, self.job.schedule, self._score(step)
        if schedule.keeps != "last" and not (
            state.best and state.best.scores and not self._beats(scores, state.best.scores)
        ):
            earlier, state.best = state.best, self._keep(step)
            if earlier:
                on_first(lambda: shutil.rmtree(self._work / str(earlier.step)))
        state.history = sorted([*state.history, Point.of(step, self._deciding(scores))], key=lambda point: point.step)
        if schedule.stopped_by == "validator":
            state.stop_reason = stopping.reason_to_stop(
                state.history, schedule.epoch_steps, self._training_loss, self._trivial
            )
        return self._entry(scores)

    @property
    def stop_reason(self) -> str | None:
        return self.state.stop_reason if self.job.schedule.stopped_by == "validator" else None

    def conclude(self, step: int) -> tuple[Weights, dict[str, float] | None]:
        """The weights that are the result, and an entry for the log if the last had not been scored.

        Nothing is remembered of this, so that a run which goes on later equals one that had not paused.
        """
        best, keeps = self.state.best, self.job.schedule.keeps
        if best and best.step == step:
            return best, None
        scored = any(point.step == step for point in self.state.history)
        last = self._score(step)
        entry = None if scored else self._entry(last)
        if best and best.scores and keeps == "best" and not self._beats(last, best.scores):
            return best, entry
        if (
            best
            and best.scores
            and keeps == "guarded"
            and stopping.is_clearly_worse(*map(self._deciding, (last, best.scores)))
        ):
            return best, entry
        return self._keep(step), entry

    def add_to(self, checkpoint: Path) -> None:
        """On the first process. The checkpoint then holds all that is needed to go on from it."""
        (checkpoint / VALIDATION).write_text(json.dumps(dataclasses.asdict(self.state)), encoding="utf-8")
        if self.state.best:
            checkpoints.link_model(self._work / str(self.state.best.step), checkpoint / BEST)

    def _score(self, step: int) -> Scores:
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self._scorer.evaluate(take(self.corpus.held_out, self.job.schedule.validation_rows))
        assert self._latest[1].scores
        return self._latest[1].scores

    @functools.cached_property
    def _trivial(self) -> float:
        found = self.job.task.trivial(take(self.corpus.held_out, self.job.schedule.validation_rows))
        return found[1] if found and not self.job.judge else -math.inf

    def _training_loss(self) -> float:
        """On a fixed sample, as the held-out rows are scored: with the averaged weights, and no dropout."""
        train = self.corpus.train
        rows = self._scorer.rows(take(train, spread(range(len(train)), TRAINING_SAMPLE)))
        return sum(row.loss for row in rows) / sum(row.units for row in rows)

    def _keep(self, step: int) -> Weights:
        assert self._latest
        self._save(self._work / str(step))
        latest, held_out = self._latest[1], self.corpus.held_out
        if not self.job.engine.sharded:
            return Weights(step, latest.scores)
        whole = latest if latest.examples == len(held_out) else None
        return Weights(step, latest.scores, evaluate_result(self.job, self._scorer, held_out, whole))

    def _deciding(self, scores: Scores) -> Scores:
        """Without a measure that is not to choose the weights."""
        in_reach = scores.measure and (self.job.judge or not self.job.task.generates or scores.measure.mean >= IN_REACH)
        return scores if in_reach and "metric_for_best_model" not in self.job.given else Scores(scores.loss)

    def _beats(self, new: Scores, best: Scores) -> bool:
        return stopping.is_better(self._deciding(new), self._deciding(best))

    def _entry(self, scores: Scores) -> dict[str, Any]:
        entry, judge = {"eval_loss": scores.loss.mean}, self.job.judge
        if scores.measure:
            sign = -1 if judge and not judge.higher_is_better else 1
            entry[f"eval_{'metric' if judge else self.job.task.measure}"] = sign * scores.measure.mean
        return entry


def evaluate_result(job: Job, scorer: Scorer, held_out: Dataset, known: Evaluation | None = None) -> Evaluation:
    """On all held-out examples, unless that is `known`, and on those of earlier stages."""
    unjudged = dataclasses.replace(scorer, judge=None)
    earlier = {name: unjudged.evaluate(corpus.held_out).loss for name, corpus in job.stage.earlier.items()}
    return dataclasses.replace(known or scorer.evaluate(held_out, job.options.eval_answers), earlier_stages=earlier)
