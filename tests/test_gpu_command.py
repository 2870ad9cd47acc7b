"""The GPU command's results reach the docs. `make rehearse` runs the command itself."""

import pytest

from benchmarks import gpu

RESULTS = {
    "device": "A GPU",
    "simulated": False,
    "versions": {"torch": "2.11"},
    "stages": {
        "step, 1B shapes": {"table": {"Ours": {"Full": 0.8}, "Theirs": {"LoRA": 2}}},
        "tests": {"summary": "failed"},
    },
}


def test_results_replace_only_their_own_part_of_the_page(tmp_path):
    page, text = tmp_path / "speed.md", (gpu.ROOT / "docs/results/step.md").read_text(encoding="utf-8")
    page.write_text(text, encoding="utf-8")
    for _ in range(2):
        gpu.write_docs(RESULTS, page)
    written = page.read_text(encoding="utf-8")
    assert written.count("| Ours | 0.80 |  |\n| Theirs |  | 2.00 |\n\nThe tests: failed.\n") == 1
    assert written.startswith(text.partition(gpu.MARKS[0])[0]) and written.endswith(text.partition(gpu.MARKS[1])[2])
    with pytest.raises(SystemExit, match="rehearsal"):
        gpu.write_docs({**RESULTS, "simulated": True}, page)


def test_the_race_with_trl_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda name: None if name == "datasets" else name)
    assert gpu.stage("trl") == "not run, as datasets cannot be imported here"


def test_a_stage_that_fails_or_hangs_is_recorded():
    assert gpu.run(["--stage", "1B"], limit=0.01)["summary"] == "ran out of time"
    failed = gpu.run(["--no-such-flag"], limit=60)
    assert not failed["passed"] and "--no-such-flag" in failed["output"]
