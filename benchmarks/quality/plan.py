"""AdamW's sweep, and which runs a suite still needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result, Results

FIRST_HEAD_RATE = 1.28e-2
RATES = (1e-7, 1.0)  # the sweep's limits
SEEDS = (0, 1, 2)
STAGES = ("sweep", "ours", "bursts", "momentum", "seeds")

Pick = Callable[[Result], float]


def last(result: Result) -> float:
    """The validation loss at the end: what picks AdamW's rate where we do not pick a checkpoint."""
    return [float("inf"), *result.validation.values()][-1]


def best(result: Result) -> float:
    return min(result.validation.values(), default=float("inf"))


def swept(case: Case, results: Results) -> list[Job]:
    return [job for job in results if job == Job(case.name, "adamw", job.rate, job.head_rate)]


def _leader(case: Case, results: Results, pick: Pick) -> Job:
    first = Job(case.name, "adamw", case.first_rate, None if case.is_language_model else FIRST_HEAD_RATE)
    return min(swept(case, results), key=lambda job: pick(results[job]), default=first)


def _untried(case: Case, results: Results, pick: Pick) -> list[Job]:
    """The leader and its neighbours: the rate times and over 2, and the head's rate times and over 4."""
    leader = _leader(case, results, pick)
    jobs = [leader]
    for name, factor in (("rate", 2), ("rate", 1 / 2), ("head_rate", 1 / 4), ("head_rate", 4)):
        if (value := getattr(leader, name)) and RATES[0] < value * factor < RATES[1]:
            jobs.append(replace(leader, **{name: value * factor}))
    return [job for job in jobs if job not in results]


def winner(case: Case, results: Results, pick: Pick) -> Job | None:
    """The sweep's result, once all of its neighbours have lost."""
    return None if _untried(case, results, pick) else _leader(case, results, pick)


def _wanted(case: Case, results: Results) -> Iterator[tuple[str, Job]]:
    yield "sweep", Job(case.name, "start")
    yield from (("sweep", job) for pick in (last, best) for job in _untried(case, results, pick)[:1])
    ours = [Job(case.name, "flag"), Job(case.name, "recipe")]
    yield from (("ours", job) for job in ours)
    winners = [job for pick in (last, best) if (job := winner(case, results, pick))]
    yield from (("seeds", replace(job, seed=seed)) for seed in SEEDS[1:] for job in (*ours, *winners))
    if adamw := winner(case, results, last):
        if case.is_language_model:
            yield "momentum", (less := replace(adamw, beta1=0.5))
            if less in results and last(results[less]) < last(results[adamw]):
                yield "momentum", replace(adamw, beta1=0.0)
        if case.bursts:
            yield "bursts", Job(case.name, "alpha=0")
            yield from (("bursts", replace(job, bursts=True)) for job in (adamw, ours[0], Job(case.name, "alpha=0")))


def pending(cases: Sequence[Case], results: Results, stages: Sequence[str] = STAGES) -> list[Job]:
    """Stage by stage, so that a suite that is cut short has the main figures."""
    wanted = [entry for case in cases for entry in _wanted(case, results)]
    return [job for stage in stages for name, job in wanted if name == stage and job not in results]
