"""What earlier releases stored opens, and goes on."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from hf_emonavi.cli.train import LEARNT_NOTHING
from hf_emonavi.runs import records
from tests.support import stock, tiny
from tests.support.runs import history

LORA = {"model_name_or_path": "model", "lora_r": 2, "lora_target_modules": "q_proj"}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The archives hold what those commits wrote, with the model, the rows and the stages that they were given."""
    for path in Path(__file__).parents[1].glob("fixtures/runs-format-*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for config in tmp_path.rglob("adapter_config.json"):  # The same length, since checkpoints note their sizes.
        times = config.stat()
        config.write_text(config.read_text().replace('"/tmp/runs/model"', '"model"'.ljust(len('"/tmp/runs/model"'))))
        os.utime(config, (times.st_atime, times.st_mtime))


@pytest.mark.parametrize(("commit", "version"), [("5117259", 1), ("17a87ca", 1), ("67f74dc", 2), ("d53ac90", 3)])
def test_runs_stages_and_merges_of_a_release_open_and_go_on(recipes, tmp_path, released, commit, version):
    run = tmp_path / commit / "lora"
    assert json.loads((run / records.RECORD).read_text())["format_version"] == version
    assert records.record_of(run.parent / "merge").history[0].startswith("Run lora trained")

    flags = LORA | {"train_file": "rows.jsonl"}
    before = tiny.snapshot(run)
    recipes(out=run, max_steps=2, **flags)
    was = "not set" if version == 1 else "False"
    assert f"--use_rslora was {was}" in recipes.error(out=run, max_steps=4, use_rslora=True, **flags)
    assert tiny.snapshot(run) == before
    (run / "README.md").write_text("mine")
    recipes(out=run, max_steps=4, **flags)
    assert f"Continuing from {run}/checkpoint-2" in recipes.messages
    assert (tiny.outcome(run)["steps"], (run / "README.md").read_text()) == (4, "mine")

    with open("stages.yaml", "a") as file:
        file.write("  - name: two\n    method: continue\n")
    recipes.other("layered", "--config", "stages.yaml", "--output_dir", f"{commit}/layered")
    assert tiny.outcome(tmp_path / commit / "layered/two")["steps"] == 2
    recipes.other("merge", f"{commit}/merge", "--fold", "--output_dir", "whole")
    assert stock.load(tmp_path / "whole").generation_config.eos_token_id == [2, 0]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("commit", ["17a87ca", "d53ac90"])
@pytest.mark.parametrize("command", ["full", "finish"])
def test_an_unfinished_run_ends_with_its_best_checkpoint(recipes, tmp_path, released, commit, command):
    """Its held-out rows are unlike the others, so each evaluation was worse than the one before."""
    run = tmp_path / commit / "best"
    best, best_loss = weights(run / "checkpoint-2"), history(run / "checkpoint-2", "eval_loss")[-1]
    flags = {"model_name_or_path": "model", "train_file": "rows.jsonl", "eval_file": "unlike.jsonl", "max_steps": 12}
    flags |= {"eval_steps": 2, "load_best_model_at_end": True, "learning_rate": 0.03, "lr_scheduler_type": "constant"}
    if command == "finish":
        recipes.other("finish", run, status=1)
        assert "did not record its flags" in recipes.messages
        status = LEARNT_NOTHING * (commit == "d53ac90")  # The earlier release kept no score of the start.
        recipes.other("finish", run, *recipes.command("full", run, **flags)[1:], status=status)
    else:
        recipes("full", run, **flags)
    results = tiny.read_json(run / "all_results.json")
    assert (results["result_step"], results["steps"], weights(run)) == (2, 12 if command == "full" else 9, best)
    assert results["eval_loss"] == pytest.approx(best_loss, abs=1e-5)


def test_the_best_weights_in_a_snapshot_of_0_5_0_are_scored_and_training_goes_on_unchanged(recipes, tmp_path, released):
    run, flags = tmp_path / "d53ac90/automatic", {"model_name_or_path": "model", "max_steps": 30}
    flags |= {"train_file": "rows.jsonl", "eval_file": "rows.jsonl"}
    last = recipes("full", shutil.copytree(run, tmp_path / "last"), load_best_model_at_end=False, **flags)
    recipes("full", run, load_best_model_at_end=True, **flags)
    seen = {step: loss for step, loss, *_ in tiny.read_json(run / "checkpoint-30/validation.json")["history"]}
    assert seen[23] == pytest.approx(history(run, "eval_loss")[1]) == pytest.approx(1.4251, abs=1e-4)
    assert weights(run / "checkpoint-30") == weights(last)


def test_preferences_of_0_5_0_end_as_they_would_have(recipes, tmp_path, released):
    flags = LORA | {"train_file": "pairs.jsonl", "max_steps": 6, "optim": "adamw_torch", "learning_rate": 0.01}
    results = tiny.read_json(recipes(out=tmp_path / "d53ac90/preference", **flags) / "all_results.json")
    assert "Continuing from" in recipes.messages
    assert [results["base_loss"], results["eval_loss"]] == pytest.approx([0.693147, 0.692723], abs=3e-6)
