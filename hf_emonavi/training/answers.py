"""A model's answers to held-out prompts: judged by a metric, compared as tool calls, or picked to be read."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.examples import column
from hf_emonavi.models.generation import decoded
from hf_emonavi.tasks.task import Exchange, Task
from hf_emonavi.training.judges import CALL_MARKER, Judge, calls_in, same_calls
from hf_emonavi.training.scores import Ratio

SAMPLES, WRONG_SAMPLES = 3, 8  # The answers kept to be read: of any kind, and further wrong ones.
SEARCHED = 256  # The examples that are searched for those.

Generate = Callable[[Sequence[Sequence[int]], int], list[str]]
"""The answers to these prompts, in so many tokens at most."""


class Answers:
    """Only an answer that is needed, and that the predictions do not give, is generated."""

    def __init__(
        self,
        task: Task,
        tokenizer: PreTrainedTokenizerBase,
        examples: Dataset,
        predictions: Sequence[Any],
        generate: Generate,
    ) -> None:
        self._task, self._tokenizer, self._generate = task, tokenizer, generate
        self._examples, self._predictions = examples, predictions
        self._known: dict[int, list[Exchange]] = {}

    def _of(self, at: int) -> list[Exchange]:
        if at not in self._known:
            self._known[at] = self._task.exchanges(self._examples[at], self._predictions[at], self._tokenizer)
        return self._known[at]

    def _answered(self, exchanges: Sequence[Exchange], most_tokens: float = math.inf) -> list[Exchange]:
        """An answer may be half as long again as the longest reply."""
        unknown = [one for one in exchanges if one.answer is None]
        room = min(most_tokens, 1.5 * max((len(one.reply_ids) for one in unknown), default=0) + 8)
        texts = iter(self._generate([one.prompt_ids for one in unknown], int(room)) if unknown else ())
        return [replace(one, answer=next(texts).strip()) if one.answer is None else one for one in exchanges]

    def judged(self, judge: Judge) -> Ratio:
        """The last answer of each row, by this metric. It is negated if lower is better."""
        rows, sign = column(self._examples, "row"), 1 if judge.higher_is_better else -1
        lasts = [at for at in range(len(rows)) if at + 1 == len(rows) or rows[at] != rows[at + 1]]
        sums, counts, fields = [0.0] * len(rows), [0.0] * len(rows), self._examples["fields"][:]
        for at, one in zip(lasts, self._answered([self._of(at)[-1] for at in lasts]), strict=True):
            value, counts[at] = judge.score(one.answer or "", one.wanted, json.loads(fields[at] or "{}"))
            sums[at], share = sign * float(value), value / (counts[at] or 1)
            self._known[at] = [replace(one, score=share if judge.higher_is_better else 1 - share)]
        return Ratio(sums, counts)

    def right_calls(self, most: int) -> list[float]:
        """For up to so many replies that call tools, whether the answer makes the same calls, in whatever words."""
        calls = [
            (at, number)
            for at in spread(range(len(self._examples)), 4 * most)
            for number, one in enumerate(self._of(at))
            if one.score is not None and one.reply_ids and self._is_call(one)
        ]
        calls = spread(calls, most)
        for (at, number), one in zip(
            calls, self._answered([self._of(at)[number] for at, number in calls]), strict=True
        ):
            self._known[at][number] = replace(one, score=float(same_calls(one.answer or "", one.wanted)))
        return [self._known[at][number].score or 0.0 for at, number in calls]

    def _is_call(self, one: Exchange) -> bool:
        return bool(calls_in(one.wanted) or CALL_MARKER.search(decoded(self._tokenizer, one.reply_ids, markers=True)))

    def samples(self, most: int, most_tokens: int, wrong_ones: bool) -> list[dict[str, Any]]:
        """A few answers that are the same for any model, and with `wrong_ones` some that do worse than others."""
        places = range(len(self._examples))
        chosen = [self._of(at)[-1] for at in spread(places, min(SAMPLES, most))]
        if wrong_ones:
            marked = [
                (one.score, one) for at in spread(places, SEARCHED) for one in self._of(at) if one.score is not None
            ]
            marked.sort(key=lambda pair: pair[0])
            worse = [one for score, one in marked if score < marked[-1][0] and one not in chosen]
            chosen += worse[: min(WRONG_SAMPLES, most - len(chosen))]
        keys = ("prompt", "wanted", "answer", "score")
        return [{key: getattr(one, key) for key in keys} for one in self._answered(chosen, most_tokens)]


def spread(items: Sequence[Any], most: int) -> list[Any]:
    return [items[at * len(items) // min(most, len(items))] for at in range(min(most, len(items)))]
