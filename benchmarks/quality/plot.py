"""One panel for each case: AdamW's loss by rate, and the one run of EmoNAVI as a line across it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.quality import plan, tables
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Results

COLUMNS = 4
LINES = {"emonavi": ("#c2410c", "-"), "prodigy": ("#2563eb", ":")}


def draw(cases: Sequence[Case], results: Results, path: Path) -> None:
    rows = math.ceil(len(cases) / COLUMNS)
    figure = Figure(figsize=(3 * COLUMNS, 2.6 * rows + 0.4), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for case, panel in zip(cases, panels, strict=False):
        sweep = plan.swept(case, case.steps, results)
        panel.plot(list(sweep), list(sweep.values()), "o-", color="#52525b", label="AdamW, by learning rate")
        for method, (colour, style) in LINES.items():
            if run := tables.by_seed(case, method, results).get(0):
                panel.axhline(run.loss, color=colour, linestyle=style, label=f"{tables.PEERS[method]}, no rate given")
        panel.set_title(f"{case.title}\n{case.steps:,} steps on {case.rows:,} rows", fontsize=9)
        panel.set_xscale("log")
        panel.set_xticks(list(sweep), [tables.rate_text(rate) for rate in sweep])
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[len(cases) :]:
        panel.axis("off")
    entries = {line.get_label(): line for panel in panels for line in panel.lines}
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=len(entries), frameon=False)
    figure.supylabel("held-out loss", fontsize=10)
    figure.savefig(path, dpi=110)
