"""AdamW's sweep, and which runs a suite still needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from benchmarks.quality import parts
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Results

USUAL_RATE = 3e-4
RATES = (1e-7, 1.0)  # the sweep's limits
BETAS = (0.9, 0.5)
SEEDS = (0, 1)
STAGES = ("ours", "adamw", "parts")


def seeded(job: Job) -> list[Job]:
    return [replace(job, seed=seed) for seed in SEEDS]


def _validation(job: Job, results: Results) -> float:
    return fmean(results[run].validation if run in results else math.inf for run in seeded(job))


def _leader(case: Case, results: Results) -> Job:
    """The settings with the lowest validation loss in the mean of the seeds."""
    first = Job(case.name, "adamw", case.first_rate, None if case.is_language_model else case.first_head_rate)
    swept = [job for job in results if (job.case, job.method, job.seed) == (case.name, "adamw", SEEDS[0])]
    swept = [job for job in swept if bool(job.head_rate) == bool(first.head_rate)]
    return min([first, *swept], key=lambda job: _validation(job, results))


def _untried(case: Case, results: Results) -> list[Job]:
    """The leader and its neighbours: the rate times and over 2, the head's times and over 4, and the other β₁."""
    leader = _leader(case, results)
    jobs = [leader]
    for name, factor in (("rate", 2), ("rate", 1 / 2), ("head_rate", 1 / 4), ("head_rate", 4)):
        if (value := getattr(leader, name)) and RATES[0] < value * factor < RATES[1]:
            jobs.append(replace(leader, **{name: value * factor}))
    jobs += [replace(leader, beta1=beta1) for beta1 in BETAS]
    return [run for job in jobs for run in seeded(job) if run not in results]


def winner(case: Case, results: Results) -> Job | None:
    """The sweep's result, once all of its neighbours have lost."""
    return None if _untried(case, results) else _leader(case, results)


def usual(case: Case) -> Job:
    """AdamW as many people run it, with one rate for everything."""
    return Job(case.name, "adamw", USUAL_RATE)


def _wanted(case: Case, results: Results) -> Iterator[tuple[str, Job]]:
    yield from (("ours", job) for job in seeded(Job(case.name, "flag")))
    yield from (("adamw", job) for job in (Job(case.name, "start"), *_untried(case, results)[:1], *seeded(usual(case))))
    for name, part in parts.WITHOUT.items():
        yield from (("parts", job) for job in seeded(Job(case.name, name)) if case.name in part.cases)


def pending(cases: Sequence[Case], results: Results, stages: Sequence[str] = STAGES) -> list[Job]:
    """Case by case, so that a suite that is cut short has whole rows."""
    wanted = [entry for case in cases for entry in _wanted(case, results)]
    return [job for stage, job in wanted if stage in stages and job not in results]
