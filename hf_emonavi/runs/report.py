"""`report.html` and `emonavi report`: one page, with nothing to fetch, that plots a run or compares several."""

import html
import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_emonavi.data.digests import digest
from hf_emonavi.errors import UserError
from hf_emonavi.runs import checkpoints
from hf_emonavi.runs.evaluation import Evaluation, comparison
from hf_emonavi.runs.records import EVALUATION, RESULTS, STATE

MAX_POINTS = 2000
SEAL = "<!-- emonavi {} -->\n"  # A page ends with its own digest, which shows whether it has been edited.
# Each panel's title, and for each of its lines the keys that may hold it, its name, style and opacity.
PANELS: dict[str, list[tuple[Sequence[str], str, str, float]]] = {
    "Training loss": [
        (("loss",), "loss", "-", 0.4),
        (("emo/ema_short",), "short average", "-", 1.0),
        (("emo/ema_long",), "long average", "--", 1.0),
    ],
    "Held-out loss": [(("eval_loss",), "", ".-", 1.0)],
    "Step size": [(("emo/step_size", "learning_rate"), "", "-", 1.0)],
    "σ, the emotional scalar": [(("emo/sigma",), "", "-", 1.0)],
    "Skipped steps": [(("emo/skipped",), "", "-", 1.0)],
}
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em; color: #222; }}
table {{ border-collapse: collapse; }} svg {{ width: 100%; height: auto; }} h1, td {{ overflow-wrap: break-word; }}
th, td {{ text-align: left; vertical-align: top; padding: .3em 1em .3em 0; border-bottom: 1px solid #ddd; }}
.answers {{ table-layout: fixed; width: 100%; }} .answers td {{ white-space: pre-wrap; }}
.answers th:first-child {{ width: 4em; }} table + table, details {{ margin-top: 1em; }}
</style>
<h1>{title}</h1>
{evaluations}
<h2>Training</h2>
<table>
{rows}
</table>
<p>A dashed upright line is the start of a stage, a dotted one the stop, and a star the weights that were kept.</p>
{plot}
</html>
"""


@dataclass(frozen=True)
class Run:
    """A name, and the name and folder of each of its stages. A plain run has one."""

    name: str
    stages: Sequence[tuple[str, Path]]


@dataclass(frozen=True)
class _Log:
    name: str
    start: int
    steps: int
    history: list[dict[str, Any]]
    results: dict[str, Any]


def _read_logs(run: Run) -> list[_Log]:
    logs: list[_Log] = []
    for name, folder in run.stages:
        places = [folder, *(checkpoint.path for checkpoint in checkpoints.find_all(folder))]
        path = next((place / STATE for place in places if (place / STATE).is_file()), None)
        if path is None:
            raise UserError(f"{folder} has no {STATE}, nor a checkpoint with one.")
        try:
            state = json.loads(path.read_bytes())
            results = json.loads((folder / RESULTS).read_bytes()) if (folder / RESULTS).is_file() else {}
            logs.append(_Log(name, sum(log.steps for log in logs), state["global_step"], state["log_history"], results))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a Trainer's state: {error!r}") from None
    return logs


def _points(log: _Log, keys: Sequence[str]) -> tuple[list[int], list[float]]:
    for key in keys:
        if entries := [entry for entry in log.history if key in entry]:
            entries = entries[:: -(len(entries) // MAX_POINTS + 1)][::-1]
            return [log.start + entry["step"] for entry in entries], [entry[key] for entry in entries]
    return [], []


def _plot(runs: Sequence[list[_Log]], colours: Sequence[str]) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 11))
    figure.subplots_adjust(left=0.09, right=0.98, top=0.96, bottom=0.05, hspace=0.4)
    panels = dict(zip(PANELS, figure.subplots(len(PANELS), sharex=True, height_ratios=[3, 3, 2, 2, 1]), strict=True))
    for logs, colour in zip(runs, colours, strict=True):
        for log in logs:
            for title, axes in panels.items():
                for keys, label, style, opacity in PANELS[title]:
                    steps, values = _points(log, keys)
                    label = label if log is runs[0][0] and steps else ""
                    axes.plot(steps, values, style, color=colour, alpha=opacity, label=label, linewidth=1.2)
                if log.start:
                    axes.axvline(log.start, color=colour, linestyle="--", linewidth=0.8)
            if len(logs) > 1:
                top = panels["Training loss"]
                top.text(log.start, 0.97, f" {log.name}", transform=top.get_xaxis_transform(), va="top", color=colour)
            if "base_loss" in log.results:
                panels["Held-out loss"].plot(log.start, log.results["base_loss"], "o", color=colour)
            if "eval_loss" in log.results:
                step = log.start + log.results.get("result_step", log.steps)
                panels["Held-out loss"].plot(step, log.results["eval_loss"], "*", color=colour, markersize=12)
        for axes in panels.values() if logs[-1].results else ():
            axes.axvline(logs[-1].start + logs[-1].steps, color=colour, linestyle=":")
    for title, axes in panels.items():
        axes.set_title(title, loc="left", fontsize=11)
        axes.grid(alpha=0.25)
        axes.tick_params(labelbottom=True)
    if panels["Training loss"].get_legend_handles_labels()[0]:
        panels["Training loss"].legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False)
    panels["Skipped steps"].set(xlabel="step", ylim=(-0.1, max(1, panels["Skipped steps"].get_ylim()[1])))
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "emonavi"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, in its own fonts.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _table(rows: Sequence[Sequence[Any]], style: str = "") -> str:
    cells = [[html.escape(f"{cell:.3f}" if isinstance(cell, float) else str(cell)) for cell in row] for row in rows]
    lines = [
        f"<tr>{tag}{tag.join(row)}</tr>" for row, tag in zip(cells, ["<th>"] + ["<td>"] * len(cells), strict=False)
    ]
    return f'<table class="{style}">{"".join(lines)}</table>'


def _mark(score: float | None) -> str:
    return "" if score is None else "✓ right" if score == 1 else "✗ wrong" if score == 0 else f"{score:.3g}"


def _evaluation(name: str, folder: Path) -> str:
    """Before and after, for a run of the recipes."""
    try:
        stored = json.loads((folder / EVALUATION).read_bytes())
        before, after = Evaluation.read(stored["before"]), Evaluation.read(stored["after"])
        verdict = json.loads((folder / RESULTS).read_bytes()).get("verdict", "")
    except (OSError, ValueError, KeyError, TypeError):
        return ""
    assert after is not None
    found = after.metrics
    parts = [f"<h2>Before and after{html.escape(name)}</h2>", f"<p><b>{html.escape(verdict)}</b></p>"]
    parts += [_table(comparison(before, after, ("before", "after")))]
    if found.samples:
        earlier = {one["prompt"]: one["answer"] for one in before.metrics.samples} if before else {}
        rows = [
            [_mark(one.get("score")), one["prompt"], one["wanted"], earlier.get(one["prompt"], ""), one["answer"]]
            for one in sorted(found.samples, key=lambda one: one.get("score") or 0)
        ]
        parts += ["<p>Some held-out prompts, with the wrong answers first. This page is never uploaded.</p>"]
        parts += [_table([["", "Prompt", "In the data", "Before", "After"], *rows], "answers")]
    for summary, heading, entries in (
        ("The commonest confusions", ["label", "taken for", "rows"], found.confusions),
        (
            "Each class, worst first",
            ["class", "precision", "recall", "F1", "support"],
            sorted(found.classes, key=lambda one: one["f1"]),
        ),
    ):
        if entries:
            table = _table([heading, *(list(one.values()) for one in entries)])
            parts.append(f"<details{' open' * (len(entries) <= 10)}><summary>{summary}</summary>{table}</details>")
    return "\n".join(parts)


def write(runs: Sequence[Run], path: Path) -> None:
    from matplotlib.colors import TABLEAU_COLORS

    logs = [_read_logs(run) for run in runs]
    palette = [str(colour) for colour in TABLEAU_COLORS.values()]
    colours = [palette[number % len(palette)] for number in range(len(runs))]
    staged = any(len(stages) > 1 for stages in logs)
    rows = [f"<tr><th>Run{'<th>Stage' * staged}<th>Steps<th>Held-out loss<th>Why it stopped"]
    for run, stages, colour in zip(runs, logs, colours, strict=True):
        for log in stages:
            loss = f"{log.results['eval_loss']:.4f}" if "eval_loss" in log.results else ""
            stage = [log.name if len(stages) > 1 else ""] * staged
            cells = [run.name, *stage, log.steps, loss, log.results.get("stop_reason", "")]
            row = "<td>".join(html.escape(str(cell)) for cell in cells)
            rows.append(f'<tr><td><span style="color: {colour}">■</span>&nbsp;{row}')
    title = html.escape(", ".join(run.name for run in runs))
    evaluations = [_evaluation(f": {run.name}" * (len(runs) > 1), run.stages[-1][1]) for run in runs]
    plot = _plot(logs, colours)
    page = PAGE.format(title=title, evaluations="\n".join(evaluations), rows="\n".join(rows), plot=plot)
    path.write_bytes((page + SEAL.format(digest([page]))).encode())


def is_unedited(path: Path) -> bool:
    page, _, _ = (text := path.read_bytes().decode(errors="replace")).rpartition(SEAL.partition("{")[0])
    return text == page + SEAL.format(digest([page]))
