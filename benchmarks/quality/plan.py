"""Which runs a suite still needs, given those that are done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Results

RATES = tuple(float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 3))
SEEDS = (0, 1, 2)  # for EmoNAVI and the best AdamW
PEERS = ("adamw-default", "prodigy", "schedulefree", "paper")


def early_steps(case: Case) -> tuple[int, ...]:
    return (case.steps // 4, case.steps // 2) if case.any_time else ()


def swept(case: Case, steps: int, results: Results) -> dict[float, float]:
    """The first seed's held-out loss at each rate tried."""
    jobs = {rate: Job(case.name, "adamw", steps, rate) for rate in RATES}
    return {rate: results[job].loss for rate, job in jobs.items() if job in results}


def _rates_to_try(case: Case, steps: int, results: Results) -> list[float]:
    losses = swept(case, steps, results)
    at = RATES.index(min(losses, key=losses.__getitem__, default=case.first_rate))
    return [RATES[near] for near in (at, at + 1, at - 1) if 0 <= near < len(RATES) and RATES[near] not in losses]


def best_rate(case: Case, steps: int, results: Results) -> float | None:
    """The sweep's winner, once the rates on both sides of it have lost."""
    losses = swept(case, steps, results)
    return None if _rates_to_try(case, steps, results) else min(losses, key=losses.__getitem__)


def _wanted(case: Case, results: Results) -> Iterator[tuple[int, Job]]:
    """Each run that can be named so far, with its urgency: a suite that is cut short has the main figures."""
    name, steps = case.name, case.steps
    spoilt = [(6 if seed else 2, seed) for seed in SEEDS if case.bad_batches]
    yield from ((4 if seed else 0, Job(name, "emonavi", steps, seed=seed)) for seed in SEEDS)
    yield from ((0, Job(name, "adamw", steps, rate)) for rate in _rates_to_try(case, steps, results))
    for early in early_steps(case):
        yield from ((2, Job(name, "adamw", early, rate)) for rate in _rates_to_try(case, early, results))
    yield from ((urgency, Job(name, "emonavi", steps, None, seed, bursts=True)) for urgency, seed in spoilt)
    yield from ((1, Job(name, method, steps)) for method in PEERS)
    if case.ablated:
        yield from ((3, Job(name, method, steps)) for method in ("no-sigma", "no-average", "no-kappa"))
    if case.kind == "classifier":
        yield 4, Job(name, "no-head", steps)
    if case.kind == "seq2seq":
        yield 4, Job(name, "no-pace", steps)
    if case.epochs > 1:
        yield 4, Job(name, "no-brake", steps)
    if (best := best_rate(case, steps, results)) is None:
        return
    yield from ((urgency, Job(name, "adamw", steps, best, seed, bursts=True)) for urgency, seed in spoilt)
    yield from ((4, Job(name, "adamw", steps, best, seed)) for seed in SEEDS[1:])
    if case.ablated:
        yield 3, Job(name, "adamw-average", steps, best)
        yield 5, Job(name, "schedulefree-tuned", steps, best)


def pending(cases: Sequence[Case], results: Results) -> list[Job]:
    wanted = sorted((entry for case in cases for entry in _wanted(case, results)), key=lambda entry: entry[0])
    return [job for _, job in wanted if job not in results]
