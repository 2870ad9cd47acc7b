"""No work is lost, no local path is published, and what earlier releases stored still opens."""

import os
from pathlib import Path
from unittest.mock import create_autospec

import pytest

from hf_emonavi.runs import hub
from tests.support import tiny


def test_training_on_never_replaces_the_best_result_with_a_worse_one(recipes, noise):
    flags = {"train_file": noise, "eval_steps": 5, "learning_rate": 0.03, "lr_scheduler_type": "constant"}
    run = recipes("full", max_steps=50, load_best_model_at_end=True, **flags)
    best = tiny.outcome(run)
    assert best["result_step"] < 50
    recipes("full", max_steps=55, **flags)
    assert [tiny.outcome(run)[key] for key in ("weights", "eval_loss")] == [best["weights"], best["eval_loss"]]
    recipes("full", max_steps=55, **flags)
    assert "keeps this result unless it finds a better one" in recipes.messages
    recipes("full", max_steps=60, load_best_model_at_end=False, **flags)
    assert tiny.outcome(run)["result_step"] == 60


def test_extending_a_run_keeps_what_the_user_changed(recipes):
    run = recipes(max_steps=2, save_steps=1)
    mine = {run / "README.md": b"mine", run / "generation_config.json": b"{}", run / "checkpoint-2/notes": b"good"}
    for path, content in mine.items():
        path.write_bytes(content)
    (run / "checkpoint-1/optimizer.pt").unlink()
    mine |= tiny.snapshot(run / "checkpoint-1") | tiny.snapshot(run / "checkpoint-2")
    for steps in (5, 6):
        recipes(max_steps=steps, save_steps=1)
        assert mine.items() <= tiny.snapshot(run).items()
        assert f"| Steps trained | {steps} |" in (run / "README.new.md").read_text()
    assert [path.name for path in run.glob("*.new*")] == ["README.new.md"]
    assert sorted(path.name[-1] for path in run.glob("checkpoint-*")) == ["1", "2", "5", "6"]

    (run / "adapter_model.safetensors").write_bytes(b"pruned by hand")
    assert "was changed after a run wrote it" in recipes.error(max_steps=7)


def test_overwriting_deletes_only_what_a_run_wrote(recipes, tmp_path):
    run = tmp_path / "run"
    for name in ("README.md", "config.json", "checkpoint-2024-notes/a.txt", "checkpoint-2/a.txt"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    mine = tiny.snapshot(run)
    assert "config.json is not from a run" in recipes.error(max_steps=1, overwrite_output_dir=True)
    assert tiny.snapshot(run) == mine
    mine.pop(run / "config.json")
    (run / "config.json").unlink()
    recipes(max_steps=3, overwrite_output_dir=True)
    (run / "checkpoint-3/notes").write_text("mine")
    recipes("full", max_steps=1, overwrite_output_dir=True)
    assert mine.items() <= tiny.snapshot(run).items()
    recipes("full", max_steps=2)
    assert (run / "checkpoint-2.kept/a.txt").read_text() == (run / "checkpoint-3/notes").read_text() == "mine"


@pytest.fixture
def api(monkeypatch):
    api = create_autospec(hub.HfApi)
    api.sent, api.return_value.create_repo.return_value.repo_id = {}, "me/adapter"

    def upload_folder(folder_path, **_):
        api.sent = {path.name: content for path, content in tiny.snapshot(Path(folder_path)).items()}

    api.return_value.upload_folder.side_effect = upload_folder
    monkeypatch.setattr(hub, "HfApi", api)
    return api


def test_push_to_hub_sends_the_result_with_no_local_path(recipes, llama, tmp_path, api):
    run = recipes(max_steps=1, push_to_hub=True, hub_model_id="me/adapter", hub_token="hf_secret", hub_revision="new")
    api.assert_called_once_with(token="hf_secret")
    api.return_value.create_branch.assert_called_once()
    assert api.sent.keys() == {
        *("adapter_config.json", "adapter_model.safetensors", "README.md", "all_results.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"),
    }
    assert tiny.read_json(run / "adapter_config.json")["base_model_name_or_path"] == str(llama)
    assert b'name = "me/adapter"' in api.sent["README.md"]
    sent = list(api.sent.values())
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole", "--push_to_hub")
    assert "model.safetensors" in api.sent
    assert not any(str(tmp_path.parent).encode() in content for content in (*sent, *api.sent.values()))


def test_a_refused_token_shows_before_the_first_step(recipes, api):
    api.return_value.create_repo.side_effect = OSError("401 Unauthorized")
    assert "401 Unauthorized" in recipes.error(push_to_hub=True)
    assert not tiny.snapshot(recipes.root / "run")


def test_an_adapters_base_is_not_overwritten_by_its_fold_and_is_missed_if_it_changes(recipes, tmp_path):
    base = recipes("full", "base", max_steps=1)
    run = recipes(model_name_or_path=base, max_steps=1)
    recipes.other("merge", run, "--fold", "--output_dir", base, "--overwrite_output_dir", status=1)
    assert "holds the adapters' base model" in recipes.messages
    recipes("full", "base", max_steps=2)
    recipes.other("generate", run, "--prompt", "say red", status=1)
    assert "does not have the weights that it was trained on any more" in recipes.messages


def test_runs_with_different_templates_are_not_merged(recipes, tmp_path):
    (tmp_path / "other.jinja").write_text(tiny.CHAT_TEMPLATE)
    runs = recipes(out="a", max_steps=1), recipes(out="b", max_steps=1, chat_template=tmp_path / "other.jinja")
    recipes.other("merge", *runs, "--output_dir", tmp_path / "sum", status=1)
    assert "different chat templates" in recipes.messages
    assert not (tmp_path / "sum").exists()
    recipes.other("merge", *runs, "--weights", 0, 1, "--output_dir", tmp_path / "sum")
    assert (tmp_path / "sum/chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_follow_the_umask_so_that_a_server_of_another_user_can_read_them(recipes, tmp_path, umask):
    earlier = os.umask(umask)
    try:
        run = recipes(max_steps=2)
        recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    finally:
        os.umask(earlier)
    files = [path for folder in (run, tmp_path / "whole") for path in folder.rglob("*") if path.is_file()]
    assert sum(path.suffix == ".safetensors" for path in files) == 3
    assert {path.stat().st_mode & 0o777 for path in files} == {0o666 & ~umask}
