"""What one run is and what it measured, kept as one line of JSON each."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    case: str
    method: str  # "start", "adamw", "flag", or a key of `parts.WITHOUT`
    rate: float | None = None
    head_rate: float | None = None
    beta1: float = 0.9
    seed: int = 0


@dataclass(frozen=True)
class Score:
    loss: float  # infinite if the run diverged
    accuracy: float | None = None
    rare: float | None = None  # the accuracy on all but the commonest class

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = value and (round(value, 5) if math.isfinite(value) else math.inf)


@dataclass(frozen=True)
class Result:
    test: Score
    validation: float | None = None  # the loss that AdamW's settings are picked by
    unrelated: float | None = None
    earlier: dict[str, float] = field(default_factory=dict)  # the test loss by step
    hardware: str = ""
    course: list[list[float]] = field(default_factory=list)  # now and then: the step, the training loss and the rate


Results = dict[Job, Result]


def _result(test: dict[str, float], **rest: Any) -> Result:
    return Result(Score(**test), **rest)


def read(path: Path) -> Results:
    """Every finished run. A line that an interrupted write left incomplete is passed over, and so run again."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}]")]
    return {Job(**job): _result(**result) for job, result in records}


def append(path: Path, job: Job, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * torn + json.dumps([asdict(job), asdict(result)]) + "\n")
