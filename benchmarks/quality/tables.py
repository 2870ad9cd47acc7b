"""The tables of docs/results/quality.md, in Markdown. A run that is not among the results shows as a dash."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean

from benchmarks.quality import plan
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result, Results

MISSING = "–"
Figure = Callable[[Result], float | None]
# What picks AdamW's rate, and the figure that is compared. Where we pick a checkpoint, so does AdamW.
CONTESTS: dict[str, tuple[plan.Pick, Figure]] = {
    "flag": (plan.last, lambda result: result.last.loss),
    "recipe": (plan.best, lambda result: result.best.loss),
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _text(value: float | None, form: str = ".3f") -> str:
    return MISSING if value is None else format(value, form)


def pairs(case: Case, method: str, results: Results) -> list[tuple[Result, Result]]:
    """Our run and the swept AdamW's, for each seed that both have."""
    adamw = plan.winner(case, results, CONTESTS[method][0])
    jobs = [(Job(case.name, method, seed=seed), adamw and replace(adamw, seed=seed)) for seed in plan.SEEDS]
    return [(results[ours], results[theirs]) for ours, theirs in jobs if ours in results and theirs in results]


def means(case: Case, method: str, results: Results, figure: Figure | None = None) -> tuple[float | None, ...]:
    """Ours, AdamW's and their ratio."""
    found = [tuple(map(figure or CONTESTS[method][1], pair)) for pair in pairs(case, method, results)]
    if not found or None in found[0]:
        return None, None, None
    ours, theirs = (fmean(column) for column in zip(*found, strict=True))
    return ours, theirs, ours / theirs if theirs else None


def _summary(columns: list[list[float | None]], blanks: Sequence[int], worst: Callable = max) -> list[list[str]]:
    """The geometric mean and the worst of each whole column, after so many empty cells."""
    rows = []
    for name, combine in (("**Geometric mean**", geometric_mean), ("**Worst**", worst)):
        cells = [MISSING if None in column or not column else f"**{combine(column):.3f}**" for column in columns]
        rows.append([name, *(cell for gap, last in zip(blanks, cells, strict=True) for cell in [""] * gap + [last])])
    return rows


def _losses(cases: Sequence[Case], results: Results) -> str:
    rows, ratios = [], []
    for case in cases:
        start = results.get(Job(case.name, "start"))
        flag, recipe = (means(case, method, results) for method in CONTESTS)
        seeds = sorted({len(pairs(case, method, results)) for method in CONTESTS})
        figures = (start and start.last.loss, flag[1], flag[0], flag[2], recipe[1], recipe[0], recipe[2])
        rows.append([f"`{case.name}`", "–".join(map(str, seeds)), *map(_text, figures)])
        ratios.append((flag[2], recipe[2]))
    header = ["Case", "Seeds", "Before", "AdamW, last", "Flag", "Ratio", "AdamW, best", "Recipe", "Ratio"]
    return markdown(header, rows + _summary([[pair[at] for pair in ratios] for at in (0, 1)], (4, 2)))


def language_models(cases: Sequence[Case], results: Results) -> str:
    return _losses([case for case in cases if case.is_language_model], results)


def others(cases: Sequence[Case], results: Results) -> str:
    cases, rows = [case for case in cases if not case.is_language_model], []
    for case in (case for case in cases if case.task != "regression"):
        figures = (lambda result: result.last.accuracy, lambda result: result.last.rare)
        found = [value for figure in figures for value in means(case, "flag", results, figure)[1::-1]]
        rows.append([f"`{case.name}`", *(_text(value, ".1%") for value in found)])
    header = ["Case", "Accuracy: AdamW", "Flag", "Without the commonest class: AdamW", "Flag"]
    return f"{_losses(cases, results)}\n\n{markdown(header, rows)}"


def fewer_steps(case: Case, results: Results) -> float | None:
    """AdamW's steps over ours to its last loss, on the seeds' mean curve. Never reaching it counts as twice as many."""
    found, start = pairs(case, "flag", results), results.get(Job(case.name, "start"))
    if not found or start is None or not all(ours.earlier for ours, _ in found):
        return None
    goal = fmean(theirs.last.loss for _, theirs in found)
    curves = [{0: start.last.loss, **ours.earlier, case.steps: ours.last.loss} for ours, _ in found]
    curve = [(int(at), fmean(losses[at] for losses in curves)) for at in curves[0]]
    for (before, above), (after, below) in itertools.pairwise(curve):
        if below <= goal < above:
            return case.steps / (before + (after - before) * (above - goal) / (above - below))
    return 0.5


def steps(cases: Sequence[Case], results: Results) -> str:
    cases = [case for case in cases if case.is_language_model and case.lora_rank]
    found = [fewer_steps(case, results) for case in cases]
    rows = [[f"`{case.name}`", _text(value, ".2f")] for case, value in zip(cases, found, strict=True)]
    return markdown(["Case", "Times fewer steps"], rows + _summary([found], [0], min))


def stronger(cases: Sequence[Case], results: Results) -> str:
    """The flag on the first seed, against AdamW with its rate picked by the test rows, and with β₁ swept."""
    rows, columns = [], ([], [])
    for case in (case for case in cases if case.is_language_model):
        adamw, ours = plan.winner(case, results, plan.last), results.get(Job(case.name, "flag"))
        swept = [results[job] for job in plan.swept(case, results)]
        betas = [result for job, result in results.items() if replace(job, beta1=None) == adamw]
        rivals = (
            min(swept, key=lambda result: result.last.loss, default=None),
            min(betas, key=plan.last) if len(betas) > 1 else None,
        )
        for column, rival in zip(columns, rivals, strict=True):
            column.append(ours and rival and ours.last.loss / rival.last.loss)
        rows.append([f"`{case.name}`", *(_text(column[-1]) for column in columns)])
    return markdown(["Case", "Rate picked by the test rows", "β₁ swept"], rows + _summary(list(columns), (0, 0)))


def forgetting(cases: Sequence[Case], results: Results) -> str:
    rows, ratios = [], []
    for case in (case for case in cases if case.is_language_model):
        start = results.get(Job(case.name, "start"))
        ours, theirs, ratio = means(case, "flag", results, lambda result: result.unrelated)
        rows.append([f"`{case.name}`", *map(_text, (start and start.unrelated, theirs, ours, ratio))])
        ratios.append(ratio)
    return markdown(["Case", "Before", "AdamW", "Flag", "Ratio"], rows + _summary([ratios], [3]))


def bursts(cases: Sequence[Case], results: Results) -> str:
    def losses(job: Job | None) -> str:
        found = [results.get(job and replace(job, bursts=on)) for on in (False, True)]
        return " → ".join(_text(result and result.last.loss) for result in found)

    rows = []
    for case in (case for case in cases if case.bursts):
        jobs = plan.winner(case, results, plan.last), Job(case.name, "flag"), Job(case.name, "alpha=0")
        rows.append([f"`{case.name}`", *map(losses, jobs)])
    return markdown(["Case", "AdamW", "Flag", "Flag with `alpha=0`"], rows)


def described(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in cases:
        adamw = plan.winner(case, results, plan.last)
        rates = ", ".join(f"{rate:g}" for rate in (adamw.rate, adamw.head_rate) if rate) if adamw else MISSING
        model = f"{case.model.partition('/')[2]}, {f'LoRA {case.lora_rank}' if case.lora_rank else 'full'}"
        sizes = case.batch, f"{case.steps:,}", math.ceil(10 * case.epochs) / 10
        rows.append([f"`{case.name}`", model + ("" if case.bf16 else ", fp32"), case.data, *sizes, rates])
    hardware = "; ".join(sorted({result.hardware for result in results.values()}))
    header = ["Case", "Model", "Data", "Batch", "Steps", "Epochs", "AdamW's rate"]
    return f"{markdown(header, rows)}\n\nMeasured on: {hardware}."


TABLES = {
    "language models": language_models,
    "steps": steps,
    "others": others,
    "stronger": stronger,
    "forgetting": forgetting,
    "bursts": bursts,
    "cases": described,
}
