"""`make demo` on a tiny model, through to a real server."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.support import tiny

DEMO = Path(__file__).parents[2] / "demo"


@pytest.mark.processes
def test_the_demo_serves_the_adapters_own_answer(recipes, tmp_path, monkeypatch, capsys):
    pytest.importorskip("fastapi")
    model = tiny.save_model(tmp_path / "model", chat_template=tiny.CHAT_TEMPLATE)
    monkeypatch.syspath_prepend(DEMO)
    rows = [{"prompt": row["prompt"], "response": "red cat"} for row in tiny.counting(64)]  # It can learn these.
    monkeypatch.setattr("bookings.rows", lambda _: rows)
    monkeypatch.setattr(sys, "argv", ["run.py", "--model", str(model), "--folder", str(tmp_path), "--steps", "40"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(DEMO / "run.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "The result is better" in printed
    assert "Answer: red cat\n" in printed
