"""Rewrite the generated parts of a Markdown page, and leave its prose alone. Also the plot of a run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.quality import parts
from benchmarks.quality.cases import DEVELOPMENT
from benchmarks.quality.results import Results


def fill(page: Path, tables: Mapping[str, str]) -> None:
    """Put each part between its `<!-- name -->` and `<!-- /name -->` lines, which are added if they are missing."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name, part in tables.items():
        block = f"<!-- {name} -->\n{part}\n<!-- /{name} -->"
        found = re.search(f"<!-- {name} -->.*?<!-- /{name} -->", text, re.DOTALL)
        text = text[: found.start()] + block + text[found.end() :] if found else f"{text}\n{block}\n"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, encoding="utf-8")


def plot(path: Path, results: Results) -> None:
    """The training loss and the learning rate of the runs of `parts.PLOTTED`, with the epochs marked."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2)
    for name, job in parts.PLOTTED.items():
        steps, *columns = zip(*results[job].course, strict=True)
        for panel, column in zip(panels, columns, strict=True):
            panel.plot(steps, column, label=f"{name}: test loss {results[job].test.loss:.3f}")
    case = next(case for case in DEVELOPMENT if case.name == job.case)
    for panel, title in zip(panels, ("Training loss, running mean", "Learning rate"), strict=True):
        panel.set(title=title, xlabel="step", yscale="log")
        for step in range(0, case.steps, case.rows // case.batch):
            panel.axvline(step, color="0.9", zorder=0)
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)
