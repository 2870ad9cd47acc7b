"""What one run is and what it measured, kept as one line of JSON each."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    case: str
    method: str
    steps: int
    rate: float | None = None
    seed: int = 0
    bursts: bool = False


@dataclass(frozen=True)
class Result:
    loss: float  # held out; infinite if the run diverged
    accuracy: float
    unrelated_before: float | None
    unrelated_after: float | None
    earlier: dict[str, float]  # the held-out loss by step, in cases that test stopping at any time
    hardware: str


Results = dict[Job, Result]


def read(path: Path) -> Results:
    """Every finished run. A line that an interrupted write left incomplete is passed over, and so run again."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}]")]
    return {Job(**job): Result(**result) for job, result in records}


def append(path: Path, job: Job, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * torn + json.dumps([asdict(job), asdict(result)]) + "\n")
