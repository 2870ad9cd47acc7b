import json
import re

import pytest
from matplotlib.figure import Figure

from hf_emonavi import cli
from hf_emonavi.runs import report
from tests.support import tiny
from tests.support.runs import history, stage_flags

PLOT = report._plot


@pytest.fixture
def panels(recipes, monkeypatch):
    """The lines of each panel in the last plot drawn."""
    drawn, save = {}, Figure.savefig

    def savefig(figure, *args, **kwargs):
        for axes in figure.axes:
            drawn[axes.get_title("left")] = [line.get_xydata().tolist() for line in axes.lines]
        save(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", savefig)
    monkeypatch.setattr(report, "_plot", PLOT)
    return drawn


def test_a_stages_page_plots_all_stages_so_far(recipes, panels, rows):
    run = recipes(
        **stage_flags(recipes, [{"name": "one"}, {"name": "two"}], logging_steps=1, eval_steps=2, train_file=str(rows))
    )
    shown = {"Training loss": ["loss", "emo/ema_short", "emo/ema_long"], "Step size": ["emo/step_size"]}
    for title, keys in (shown | {"σ, the emotional scalar": ["emo/sigma"]}).items():
        for key in keys:
            assert [[step, value] for step, value in enumerate(history(run / "two", key), 5)] in panels[title]
        assert [[4, 0], [4, 1]] in panels[title], "the stage boundary"
        assert [[8, 0], [8, 1]] in panels[title], "the stop"
    assert list(map(list, zip((0, 2, 4), history(run / "one", "eval_loss"), strict=True))) in panels["Held-out loss"]
    assert {value for _, value in panels["Skipped steps"][0]} == {0}
    page = (run / "two/report.html").read_text()
    assert "<svg" in page
    assert not re.search(r"""<script|<link|<img|(src|href)=["'][^#]""", page), "it must fetch nothing"
    assert str(recipes.root) not in page
    assert "<th>Stage" in page


def test_runs_of_any_trainer_compare_and_their_names_stay_text(recipes, panels, tmp_path):
    ours = recipes(out="<script>$\\frac$&", max_steps=2, logging_steps=1)
    (tmp_path / "stock/checkpoint-9").mkdir(parents=True)
    state = {"global_step": 9, "log_history": [{"step": 9, "loss": 2.5, "learning_rate": 0.25}]}
    (tmp_path / "stock/checkpoint-9/trainer_state.json").write_text(json.dumps(state))
    recipes.other("report", ours, tmp_path / "stock", "--output", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "<script" not in page
    assert "<th>Stage" not in page
    assert "&lt;script&gt;$\\frac$&amp;" in page
    assert tiny.outcome(ours)["stop_reason"] in page
    assert [[9, 0.25]] in panels["Step size"]


def test_a_folder_with_no_log_is_refused(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "has no trainer_state.json" in capsys.readouterr().err
