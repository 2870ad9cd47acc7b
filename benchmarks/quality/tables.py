"""The tables of docs/results/quality.md, in Markdown. A run that is not among the results shows as a dash."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, geometric_mean, median

from benchmarks.quality import parts, plan
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result, Results

MISSING = "–"
Figure = Callable[[Result], float | None]


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _text(value: float | None, form: str = ".3f") -> str:
    return MISSING if value is None else format(value, form)


def _loss(result: Result) -> float:
    return result.test.loss


def mean(job: Job | None, results: Results, figure: Figure = _loss) -> float | None:
    """Over the seeds, if all have run."""
    found = [figure(results[run]) if run in results else None for run in plan.seeded(job)] if job else [None]
    return None if None in found else fmean(found)


def _ratio(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours is not None and theirs else None


def _rivals(case: Case, results: Results) -> tuple[Job | None, ...]:
    return plan.usual(case), plan.winner(case, results), Job(case.name, "flag")


def _before(case: Case, results: Results, figure: Figure = _loss) -> float | None:
    return (start := results.get(Job(case.name, "start"))) and figure(start)


def losses(cases: Sequence[Case], results: Results) -> str:
    rows, columns = [], ([], [])
    for case in cases:
        *theirs, ours = (mean(job, results) for job in _rivals(case, results))
        for column, rival in zip(columns, theirs, strict=True):
            column.append(_ratio(ours, rival))
        figures = _before(case, results), *theirs, ours, *(column[-1] for column in columns)
        rows.append([f"`{case.name}`", *map(_text, figures)])
    for name, combine in {"Geometric mean": geometric_mean, "Median": median, "Worst": max}.items():
        cells = [MISSING if None in column or not column else f"**{combine(column):.3f}**" for column in columns]
        rows.append([f"**{name}**", *[""] * 4, *cells])
    return markdown(["Case", "Before", "AdamW, 3e-4", "AdamW, swept", "Flag", "Over 3e-4", "Over swept"], rows)


def answers(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in (case for case in cases if case.exact or case.task in ("preference", "classes", "entities")):
        figure: Figure = (lambda run: run.test.rare) if case.task == "entities" else (lambda run: run.test.accuracy)
        rows.append([f"`{case.name}`", *(_text(mean(job, results, figure), ".1%") for job in _rivals(case, results))])
    return markdown(["Case", "AdamW, 3e-4", "AdamW, swept", "Flag"], rows)


def fewer_steps(case: Case, results: Results) -> float | None:
    """AdamW's steps over ours to its last loss, on the seeds' mean curve. It is 0 if we never reach that loss."""
    flag, goal = Job(case.name, "flag"), mean(plan.winner(case, results), results)
    if None in (goal, start := _before(case, results), end := mean(flag, results)):
        return None
    on_the_way = [(int(at), mean(flag, results, lambda run, at=at: run.earlier[at])) for at in results[flag].earlier]
    for (before, above), (after, below) in itertools.pairwise([(0, start), *on_the_way, (case.steps, end)]):
        if below <= goal < above:
            return case.steps / (before + (after - before) * (above - goal) / (above - below))
    return 0.0


def steps(cases: Sequence[Case], results: Results) -> str:
    found = {case.name: fewer_steps(case, results) for case in cases if case.is_language_model and case.lora_rank}
    rows = [[f"`{name}`", "not reached" if value == 0 else _text(value, ".2f")] for name, value in found.items()]
    return markdown(["Case", "Times fewer steps"], rows)


def forgetting(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in (case for case in cases if case.is_language_model):
        _, theirs, ours = (mean(job, results, lambda run: run.unrelated) for job in _rivals(case, results))
        before = _before(case, results, lambda run: run.unrelated)
        rows.append([f"`{case.name}`", *map(_text, (before, theirs, ours, _ratio(ours, theirs)))])
    return markdown(["Case", "Before", "AdamW, swept", "Flag", "Ratio"], rows)


def worth(cases: Sequence[Case], results: Results) -> str:
    """How much higher the test loss is without each part, on the same seeds."""
    rows = []
    for name, part in parts.WITHOUT.items():
        found = {case: _ratio(*(mean(Job(case, way), results) for way in (name, "flag"))) for case in part.cases}
        overall = None if None in found.values() else geometric_mean(found.values()) - 1
        each = ", ".join(f"`{case}` {_text(ratio and ratio - 1, '+.1%')}" for case, ratio in found.items())
        rows.append([name, _text(overall, "+.1%"), each])
    return markdown(["Without", "Mean", "By case"], rows)


def described(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in cases:
        settings = MISSING
        if adamw := plan.winner(case, results):
            settings = ", ".join(f"{value:g}" for value in (adamw.rate, adamw.head_rate) if value) + f"; {adamw.beta1}"
        model = f"{case.model.partition('/')[2]}, {f'LoRA {case.lora_rank}' if case.lora_rank else 'full'}"
        sizes = case.batch, f"{case.steps:,}", math.ceil(10 * case.epochs) / 10
        rows.append(
            [f"`{case.name}`", model, case.data, *sizes, _text(mean(Job(case.name, "flag"), results)), settings]
        )
    hardware = "; ".join(sorted({result.hardware for result in results.values()}))
    header = ["Case", "Model", "Data", "Batch", "Steps", "Epochs", "Flag's loss", "AdamW's rates; β₁"]
    return markdown(header, rows) + (f"\n\nMeasured on: {hardware}." if hardware else "")


def of_suite(suite: str, cases: Sequence[Case], results: Results) -> dict[str, str]:
    """Each table, under the name of its place in the page."""
    found = {"cases": described(cases, results)}
    if suite == "development":
        found["parts"] = worth(cases, results)
    else:
        cases = [case for case in cases if plan.winner(case, results)]
        found["language models"] = losses([case for case in cases if case.is_language_model], results)
        found["others"] = losses([case for case in cases if not case.is_language_model], results)
        found |= {table.__name__: table(cases, results) for table in (answers, steps, forgetting)}
    return {f"{suite}: {name}": table for name, table in found.items()}
