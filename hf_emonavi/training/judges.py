"""Ways to judge an answer: those that `--metric` names, the user's own function, and the comparison of tool calls."""

import contextlib
import json
import math
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_emonavi.errors import UserError

Metric = Callable[[str, dict[str, Any]], float]
"""The user's function of an answer and their own row. Higher is better."""

CALL_MARKER = re.compile(r"<\|?tool[_▁]calls?|\[TOOL_CALLS\]|<function=|to=functions\.|<\|python_tag\|>")
_NUMBER = re.compile(r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?:(?<![\w.])-)?\.\d+")


@dataclass(frozen=True)
class Judge:
    name: str
    # Of the answer, the data's answer and the user's row: a sum and a count. The metric is their ratio over all rows.
    score: Callable[[str, str, dict[str, Any]], tuple[float, float]]
    higher_is_better: bool = True


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def json_values(text: str) -> list[Any]:
    """The objects and lists that stand in a text as JSON."""
    values, decoder, end = [], json.JSONDecoder(), 0
    for start in (match.start() for match in re.finditer(r"[{\[]", text)):
        with contextlib.suppress(ValueError, RecursionError):
            if start >= end:
                value, end = decoder.raw_decode(text, start)
                values.append(value)
    return values


def calls_in(text: str) -> list[Any]:
    """The tool calls that are written as JSON, as names with their arguments."""
    calls = []
    for value in (item for found in json_values(text) for item in (found if isinstance(found, list) else [found])):
        value = value["function"] if isinstance(value, dict) and isinstance(value.get("function"), dict) else value
        if isinstance(value, dict) and "name" in value and (keys := value.keys() & {"arguments", "parameters"}):
            arguments = value[min(keys)]
            calls.append([value["name"], json_values(arguments) if isinstance(arguments, str) else [arguments]])
    return calls


def same_calls(answer: str, wanted: str) -> bool:
    """JSON is compared by value. A template's own notation must be the same but for spacing."""
    return calls_in(answer) == calls if (calls := calls_in(wanted)) else answer.split() == wanted.split()


def word_errors(answer: str, wanted: str) -> tuple[int, int]:
    """The fewest words to replace, add or drop to make one the other, and the words that are wanted."""
    words, costs = wanted.split(), list(range(len(wanted.split()) + 1))
    for given in answer.split():
        diagonal, costs[0] = costs[0], costs[0] + 1
        for at, word in enumerate(words, 1):
            diagonal, costs[at] = costs[at], min(diagonal + (given != word), costs[at] + 1, costs[at - 1] + 1)
    return costs[-1], len(words)


def _same(name: str, read: Callable[[str], Any], what: str) -> Judge:
    def score(answer: str, wanted: str, _: Any) -> tuple[float, float]:
        if (expected := read(wanted)) in (None, []):
            raise UserError(f"--metric {name}: the held-out reply {wanted[:80]!r} has no {what}.")
        return read(answer) == expected, 1

    return Judge(name, score)


JUDGES = {
    "exact": _same("exact", str.strip, "text"),
    "number": _same("number", last_number, "number"),
    "json": _same("json", json_values, "JSON object or list"),
    "wer": Judge("wer", lambda answer, wanted, _: word_errors(answer, wanted), higher_is_better=False),
}


def judge_for(metric: str | Metric | None) -> Judge | None:
    if metric is None or metric in JUDGES:
        return JUDGES.get(str(metric))
    function = _load(metric) if isinstance(metric, str) else metric
    name = getattr(function, "__name__", type(function).__name__)

    def score(answer: str, _: str, row: dict[str, Any]) -> tuple[float, float]:
        try:
            if not math.isfinite(value := float(function(answer, row))):
                raise ValueError(f"it returned {value}")
        except Exception as error:  # The user's code may fail in any way.
            raise UserError(
                f"The metric {name} failed on the answer {answer[:200]!r} to the row {str(row)[:300]}: {error!r}"
            ) from error
        return value, 1

    return Judge(name, score)


def _load(metric: str) -> Metric:
    file, _, name = metric.rpartition(":")
    if not (file.endswith(".py") and Path(file).expanduser().is_file()):
        raise UserError(
            f"--metric must be {', '.join(JUDGES)}, or FILE.py:NAME with a file that exists; got {metric!r}."
        )
    try:
        function = runpy.run_path(str(Path(file).expanduser())).get(name)
    except Exception as error:  # The user's code may fail in any way.
        raise UserError(f"--metric: {file} failed to run: {error!r}") from None
    if not callable(function):
        raise UserError(f"--metric: {file} has no function {name!r}.")
    return function
