import json
import os
import resource
import shutil
import signal
from dataclasses import replace

import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import DefaultFlowCallback, GPTNeoXConfig, GPTNeoXForCausalLM

from benchmarks import kills
from hf_emonavi.runs import checkpoints, records
from tests.support import forks, tiny
from tests.support.forks import kill_before, signal_during
from tests.support.runs import steps_kept


@pytest.mark.parametrize(
    ("recipe", "number", "step", "flags"),
    [
        ("lora", signal.SIGINT, 3, {}),
        ("full", signal.SIGTERM, 5, {"eval_strategy": "epoch", "save_strategy": "epoch"}),  # An epoch's last step.
        ("full", signal.SIGTERM, 8, {"dtype": "bfloat16"}),  # The run's last step.
        ("lora", signal.SIGTERM, 4, {"optim": "adamw_torch", "save_strategy": "no"}),
    ],
)
def test_a_signal_finishes_the_step_and_the_same_command_continues(recipes, gpt2, recipe, number, step, flags):
    flags = {"model_name_or_path": gpt2, "max_steps": 8, **flags}
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        signal_during(step, number, patch.setattr)
        assert recipes.status(recipe, **flags) == 128 + number
    assert signal.getsignal(number) is handler
    assert steps_kept(recipes.root / "run") == [step]
    assert not (recipes.root / "run/all_results.json").exists()
    resumed = recipes(recipe, **flags)
    assert f"Continuing from {resumed}/checkpoint-{step}" in recipes.messages
    assert tiny.outcome(resumed) == tiny.outcome(recipes(recipe, "straight", **flags))


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_a_finished_run_is_left_alone_or_extended(recipes, gpt2, recipe):
    run = recipes(recipe, model_name_or_path=gpt2, max_steps=3)
    before = tiny.snapshot(run)
    recipes(recipe, model_name_or_path=gpt2, max_steps=3)
    assert "already holds the finished run" in recipes.messages
    assert "already past the 2 steps" in recipes.error(recipe, model_name_or_path=gpt2, max_steps=2)
    assert tiny.snapshot(run) == before
    recipes(recipe, model_name_or_path=gpt2, max_steps=9)
    assert tiny.outcome(run) == tiny.outcome(recipes(recipe, "long", model_name_or_path=gpt2, max_steps=9))


def test_a_model_whose_files_use_other_tensor_names_is_resumed_whole(recipes, tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=400, **sizes)).save_pretrained(folder)
    recipes("full", model_name_or_path=folder, max_steps=2)
    resumed, straight = (recipes("full", out, model_name_or_path=folder, max_steps=4) for out in ("run", "straight"))
    assert tiny.outcome(resumed) == tiny.outcome(straight)
    assert load_file(resumed / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


def test_another_run_in_the_same_folder_is_refused_with_what_differs(recipes, tmp_path, noise):
    run = recipes(max_steps=2)
    before = tiny.snapshot(run)
    for flags, difference in [
        ({"train_file": noise}, "the training data was 50 rows"),
        ({"eval_file": noise}, "the held-out data was taken from the training data"),
        ({"model_name_or_path": tiny.save_model(tmp_path / "other", seed=1)}, "another run: the model was"),
        ({"lora_r": 4}, "--lora_r was 16 and is now 4"),
        ({"learning_rate": 5e-5}, "--learning_rate was not set and is now 5e-05"),
        ({"bf16": True}, "--bf16 was not set and is now True"),
        ({"neftune_noise_alpha": 5}, "--neftune_noise_alpha was not set and is now 5"),
        ({"recipe": "full"}, "the recipe was lora and is now full"),
        ({"per_device_train_batch_size": 2}, "8 rows per step, and this command 2"),
    ]:
        assert difference in recipes.error(max_steps=4, **flags)
    assert tiny.snapshot(run) == before


def test_the_same_model_and_rows_may_move(recipes, tmp_path, llama, rows):
    shutil.move(recipes(out="first", max_steps=2), tmp_path / "run")
    moved = tmp_path / "moved.json"
    moved.write_text(json.dumps([json.loads(line) for line in rows.read_text().splitlines()]))
    run = recipes(model_name_or_path=shutil.copytree(llama, tmp_path / "model"), train_file=moved, max_steps=4)
    assert "Continuing from" in recipes.messages
    assert tiny.outcome(run) == tiny.outcome(recipes(out="straight", max_steps=4))


def test_overwriting_must_be_asked_for_and_spares_other_files(recipes, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "README.md").write_text("mine")
    (run / "notes.txt").write_text("mine")
    assert "already holds README.md" in recipes.error(max_steps=1)
    assert "--lora_target_modules" in recipes.error(overwrite_output_dir=True, lora_target_modules="nothing")
    assert (run / "README.md").read_text() == "mine"
    recipes(max_steps=3, overwrite_output_dir=True)
    recipes("full", max_steps=1, overwrite_output_dir=True)
    assert steps_kept(run) == [1]
    assert not (run / "adapter_config.json").exists()
    assert (run / "notes.txt").read_text() == "mine"
    assert "holds the model to be trained" in recipes.error(model_name_or_path=run, overwrite_output_dir=True)


def test_a_result_without_a_checkpoint_is_not_replaced(recipes):
    run = recipes(max_steps=1, save_strategy="no")
    assert steps_kept(run) == []
    assert "no checkpoint to go on from" in recipes.error(max_steps=2)


@pytest.mark.filterwarnings("error:Could not find a config file")
@pytest.mark.parametrize("recipe", ["lora", "layered"])
def test_a_run_keeps_its_commit_when_the_model_on_the_hub_gets_a_new_one(recipes, tmp_path, monkeypatch, recipe):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, commits = tmp_path / "hub/models--me--model", ["a" * 40, "b" * 40]
    (repository / "refs").mkdir(parents=True)

    def run(commit, length, out="run", **flags):
        tiny.save_model(repository / "snapshots" / commits[commit], seed=commit)
        (repository / "refs/main").write_text(commits[commit])
        if recipe != "layered":
            return recipes(recipe, out, model_name_or_path="me/model", max_steps=length, **flags)
        (tmp_path / "stages.yaml").write_text(json.dumps({"stages": [{"name": name} for name in "12"[:length]]}))
        flags |= {"config": tmp_path / "stages.yaml", "max_steps": 1}
        return recipes(recipe, out, model_name_or_path="me/model", **flags) / str(length)

    straight = tiny.outcome(run(0, 2, "straight"))
    run(0, 1)
    assert tiny.outcome(run(1, 2)) == straight
    if recipe == "lora":
        assert tiny.outcome(run(1, 2, overwrite_output_dir=True)) != straight


def test_a_folder_in_use_is_refused(recipes, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"):
        assert "Another run is using" in recipes.error(max_steps=1)
        assert (tmp_path / "run/.lock").exists()
    recipes.other("merge", recipes(max_steps=1), "--output_dir", tmp_path / "copy")
    assert not list(tmp_path.glob("*/.lock"))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda path: (path / "trainer_state.json").unlink(), "trainer_state.json is missing"),
        (lambda path: os.truncate(path / "optimizer.pt", 10), "optimizer.pt has 10 bytes"),
        (lambda path: (path / checkpoints.MARKER).write_text("{"), f"{checkpoints.MARKER} is missing"),
    ],
)
def test_a_broken_checkpoint_is_skipped_unless_it_is_named(recipes, damage, fault):
    run = recipes(max_steps=4, save_steps=2)
    broken = run / "checkpoint-4"
    damage(broken)
    assert fault in recipes.error(max_steps=5, resume_from_checkpoint=broken)
    recipes(max_steps=5)
    assert f"Skipping {broken}, which is not whole: {fault}" in recipes.messages
    assert f"Continuing from {run}/checkpoint-2" in recipes.messages
    assert tiny.outcome(run) == tiny.outcome(recipes(out="straight", max_steps=5))


def test_a_named_checkpoint_branches_off_but_never_rewinds(recipes):
    run = recipes(max_steps=4, save_steps=2)
    assert "already holds checkpoint-4" in recipes.error(max_steps=4, resume_from_checkpoint=run / "checkpoint-2")
    branch = recipes(out="branch", max_steps=4, resume_from_checkpoint=run / "checkpoint-2")
    assert "Continuing from" in recipes.messages
    assert tiny.outcome(branch) == tiny.outcome(run)


@pytest.mark.parametrize("name", ["emonavi_run.json", f"checkpoint-1/{checkpoints.MARKER}"])
def test_a_newer_format_is_refused_by_name(recipes, name):
    path = recipes(max_steps=1) / name
    path.write_text(json.dumps({"format_version": 99}))
    assert f"{path} has format version 99" in recipes.error(max_steps=2)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(st.integers(1, 120), st.booleans(), max_size=6), st.integers(1, 3))
def test_pruning_keeps_the_latest_whole_checkpoints_and_nothing_else(tmp_path_factory, sealed, keep):
    folder = tmp_path_factory.mktemp("prune")
    for step, is_whole in sealed.items():
        checkpoints.checkpoint_path(folder, step).mkdir()
        if is_whole:
            checkpoints.seal(checkpoints.checkpoint_path(folder, step), {"step": step})
    checkpoints.prune(folder, keep)
    assert steps_kept(folder) == sorted((step for step in sealed if sealed[step]), reverse=True)[:keep]
    assert len(list(folder.iterdir())) == len(steps_kept(folder))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("event", "ending", "kept"),
    [
        ("open", "checkpoint-2/trainer_state.json", []),
        ("os.rename", f"checkpoint-4/.{checkpoints.MARKER}.partial", [2]),
        ("os.remove", "optimizer.pt", [4]),
        ("os.rename", ".result.partial/all_results.json", [6]),
    ],
)
def test_after_sigkill_the_same_command_ends_with_the_right_weights(recipes, event, ending, kept):
    flags = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1}
    assert forks.run(recipes.command(**flags), kill_before, event, ending) == -signal.SIGKILL
    assert steps_kept(recipes.root / "run") == kept
    assert tiny.outcome(recipes(**flags)) == tiny.outcome(recipes(out="straight", **flags))
    assert sorted(os.listdir(recipes.root / "run")) == sorted(os.listdir(recipes.root / "straight"))


@pytest.mark.processes
def test_a_few_kills_at_random_moments(tmp_path):
    right, _ = kills.survive_kills(tmp_path, 3, 0, {"lora": kills.COMMANDS["lora"]})
    assert right == 3


def fill_disk_at(step, size):
    """From this step on, the system refuses to let any file grow beyond `size` bytes."""

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == step - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    DefaultFlowCallback.on_step_begin = on_step_begin


@pytest.mark.processes
@pytest.mark.parametrize("size", [30_000, 150_000], ids=["in the weights", "in the optimizer"])
def test_a_full_disk_gets_one_message_and_costs_no_checkpoint(recipes, size):
    flags = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1}
    assert forks.run(recipes.command(**flags), fill_disk_at, 3, size) == 1
    log = (recipes.root / "run.log").read_text()
    assert f"Could not write {recipes.root}/run/checkpoint-4" in log
    assert "Traceback" not in log
    assert [path.name for path in (recipes.root / "run").glob("checkpoint-*")] == ["checkpoint-2"]
    assert tiny.outcome(recipes(**flags)) == tiny.outcome(recipes(out="straight", **flags))


@pytest.mark.parametrize(("flag", "default"), [("max_grad_norm", 1.0), ("adam_beta1", 0.9), ("adam_beta2", 0.999)])
def test_a_flag_at_trainers_default_is_not_the_same_run_as_one_without_it(recipes, flag, default):
    run = recipes(max_steps=1)
    assert f"--{flag} was not set and is now {default}" in recipes.error(max_steps=2, **{flag: default})
    stored = tiny.read_json(run / records.RECORD)  # As format 2 wrote it, whether or not the flag was given.
    del stored["run"]["settings"]
    stored["run"]["identity"]["flags"][f"--{flag}"] = default
    now = records.record_of(run).identity
    given = replace(now, flags=now.flags | {f"--{flag}": default})
    assert [records.Record.read(stored).identity.changes(one) for one in (now, given)] == [[], []]
