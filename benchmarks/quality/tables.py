"""The tables of docs/quality.md, in Markdown. A run that is not among the results shows as a dash."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, geometric_mean

from benchmarks.quality import plan
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Job, Result, Results

MISSING = "–"
AT_BEST_RATE = ("adamw", "adamw-average", "schedulefree-tuned")
PEERS = {
    "emonavi": "EmoNAVI",
    "adamw-default": "AdamW, Trainer's default",
    "prodigy": "Prodigy",
    "schedulefree": "Schedule-Free, its default",
    "paper": '`preset="paper"`',
    "schedulefree-tuned": "Schedule-Free, AdamW's best rate",
}
ABLATIONS = {
    "emonavi": "EmoNAVI",
    "no-sigma": "`alpha=0`",
    "no-average": "`average=False`",
    "no-kappa": "`steer=False`",
    "no-head": "`head_rate=False`",
    "no-pace": "`paced=False`",
    "no-brake": "`brake=False`",
    "adamw-average": "Best AdamW with our average",
}


def rate_text(rate: float | None) -> str:
    return MISSING if rate is None else f"{rate:.0e}".replace("e-0", "e-")


def by_seed(case: Case, method: str, results: Results, bursts: bool = False) -> dict[int, Result]:
    rate = plan.best_rate(case, case.steps, results) if method in AT_BEST_RATE else None
    jobs = [Job(case.name, method, case.steps, rate, seed, bursts) for seed in plan.SEEDS]
    return {job.seed: results[job] for job in jobs if job in results}


def paired(*runs: dict[int, Result]) -> list[list[Result]]:
    """Each one's results on the seeds that all of them have."""
    return [[run[seed] for seed in plan.SEEDS if all(seed in other for other in runs)] for run in runs]


def _loss(runs: list[Result]) -> float:
    return fmean(run.loss for run in runs)


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}" if math.isfinite(value) else "diverged"


def _spread(values: list[float], form: str = ".3f") -> str:
    half_range = f" ± {(max(values) - min(values)) / 2:{form}}" if len(values) > 1 else ""
    return f"{fmean(values):{form}}{half_range}" if all(map(math.isfinite, values)) else "diverged"


def _mean_of_all(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"**{_number(geometric_mean(known))}**" if len(known) == len(values) else MISSING


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def cases_table(cases: Sequence[Case], results: Results) -> str:
    rows = (
        [f"`{c.name}`", c.title, f"{c.rows:,}", str(c.batch), f"{c.steps:,}", f"{c.epochs:g}", f"{c.held_out_rows:,}"]
        for c in cases
    )
    hardware = "; ".join(sorted({result.hardware for result in results.values()}))
    header = ["Case", "Model, weights, data", "Rows", "Batch", "Steps", "Epochs", "Held-out rows"]
    return f"{markdown(header, rows)}\n\nMeasured on: {hardware}."


def headline(cases: Sequence[Case], results: Results) -> str:
    def cell(case: Case, runs: list[Result]) -> str:
        accuracy = f" ({_spread([100 * run.accuracy for run in runs], '.1f')}%)" if case.kind == "classifier" else ""
        return _spread([run.loss for run in runs]) + accuracy

    rows, ratios = [], []
    for case in cases:
        adamw, ours = paired(by_seed(case, "adamw", results), by_seed(case, "emonavi", results))
        ratios.append(_loss(ours) / _loss(adamw) if ours else None)
        losses = [cell(case, adamw), cell(case, ours)] if ours else [MISSING] * 2
        rate = rate_text(plan.best_rate(case, case.steps, results))
        rows.append([f"`{case.name}`", str(len(ours)), rate, *losses, _number(ratios[-1])])
    rows.append(["Geometric mean", "", "", "", "", _mean_of_all(ratios)])
    causal = [ratio for case, ratio in zip(cases, ratios, strict=True) if case.kind != "classifier"]
    if 0 < len(causal) < len(cases):
        rows.append(["The same without classifiers", "", "", "", "", _mean_of_all(causal)])
    return markdown(["Case", "Seeds", "Best rate", "Best AdamW", "EmoNAVI", "Ratio"], rows)


def first_seed_ratio(case: Case, method: str, results: Results) -> float | None:
    run, adamw = (by_seed(case, name, results).get(0) for name in (method, "adamw"))
    return run.loss / adamw.loss if run and adamw else None


def _comparison(methods: dict[str, str], cases: Sequence[Case], results: Results) -> str:
    """Methods and cases with nothing to compare are left out."""
    ratios = {method: {case: first_seed_ratio(case, method, results) for case in cases} for method in methods}
    ran = [method for method in methods if any(ratios[method].values())]
    shown = [case for case in cases if any(ratios[method][case] for method in ran if method != "emonavi")]
    rows = [[f"`{case.name}`", *(_number(ratios[method][case]) for method in ran)] for case in shown]
    if len(shown) > 1:
        rows.append(["Geometric mean", *(_mean_of_all([ratios[method][case] for case in shown]) for method in ran)])
    return markdown(["Case", *(methods[method] for method in ran)], rows)


def forgetting(cases: Sequence[Case], results: Results) -> str:
    rows, ratios = [], []
    for case in (case for case in cases if case.unrelated_rows):
        both = paired(by_seed(case, "adamw", results), by_seed(case, "emonavi", results))
        adamw, ours = ([run.unrelated_after for run in runs] for runs in both)
        ratios.append(fmean(ours) / fmean(adamw) if ours else None)
        losses = [_number(both[0][0].unrelated_before), _spread(adamw), _spread(ours)] if ours else [MISSING] * 3
        rows.append([f"`{case.name}`", *losses, _number(ratios[-1])])
    rows.append(["Geometric mean", "", "", "", _mean_of_all(ratios)])
    return markdown(["Case", "Before", "After the best AdamW", "After EmoNAVI", "Ratio"], rows)


def any_time(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in cases:
        ours = by_seed(case, "emonavi", results).get(0)
        for steps in plan.early_steps(case):
            rate = plan.best_rate(case, steps, results)
            adamw = plan.swept(case, steps, results)[rate] if rate else None
            loss = ours.earlier.get(str(steps)) if ours else None
            figures = map(_number, (adamw, loss, loss / adamw if loss and adamw else None))
            rows.append([f"`{case.name}`", f"{steps} of {case.steps:,}", rate_text(rate), *figures])
    return markdown(["Case", "Steps", "Best rate", "AdamW tuned for that length", "EmoNAVI, stopped", "Ratio"], rows)


def bad_batches(cases: Sequence[Case], results: Results) -> str:
    rows = []
    for case in (case for case in cases if case.bad_batches):
        runs = paired(
            *(by_seed(case, method, results, bad) for method in ("adamw", "emonavi") for bad in (False, True))
        )
        cells = [MISSING] * 3
        if runs[0]:
            adamw, ours = (_loss(spoilt) - _loss(clean) for clean, spoilt in (runs[:2], runs[2:]))
            cells = [f"{adamw:+.3f}", f"{ours:+.3f}", f"{ours / adamw:.2f}" if adamw > 0 else MISSING]
        rows.append([f"`{case.name}`", str(len(runs[0])), *cells])
    return markdown(["Case", "Seeds", "Best AdamW loses", "EmoNAVI loses", "Ratio"], rows)


TABLES: dict[str, Callable[[Sequence[Case], Results], str]] = {
    "cases": cases_table,
    "headline": headline,
    "peers": lambda cases, results: _comparison(PEERS, cases, results),
    "ablations": lambda cases, results: _comparison(ABLATIONS, cases, results),
    "forgetting": forgetting,
    "any-time": any_time,
    "bad-batches": bad_batches,
}
