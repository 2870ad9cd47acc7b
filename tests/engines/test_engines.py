"""The recipes on two real processes."""

import json
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file

from tests import launch
from tests.support import stock, tiny
from tests.support.forks import on_engine
from tests.support.runs import steps_kept

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("recipe", ["lora", "full"])
@pytest.mark.parametrize("engine", launch.ENGINES)
def test_sigterm_to_one_rank_then_the_same_command_leaves_the_best_model(recipes, tmp_path, engine, recipe):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(7, seed=1))  # The ranks get unequal shares.
    data = tiny.write_rows(tmp_path / "train.jsonl", tiny.counting(16))
    flags = {"train_file": data, "eval_file": held_out, "eval_steps": 3, "bf16": False}
    flags |= tiny.BOLD | {"learning_rate": 0.03}
    straight = tiny.outcome(on_engine(recipes, engine, recipe, "straight", **flags))
    assert 0 < straight["result_step"] < straight["steps"]

    step = straight["steps"] - 2
    run = on_engine(recipes, engine, recipe, "run", signal_at=step, **flags)
    assert steps_kept(run) == [step]
    on_engine(recipes, engine, recipe, "run", **flags)
    assert launch.ON_GPU or tiny.outcome(run) == straight
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, held_out), abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "launcher"),
    [
        ("fsdp2", ("--fsdp_state_dict_type", "SHARDED_STATE_DICT")),
        pytest.param("zero3", ("--zero3_save_16bit_model", "false"), marks=launch.ENGINES[-1].marks),
    ],
)
def test_the_result_is_whole_even_if_the_engine_was_told_to_save_shards(recipes, rows, engine, launcher):
    run = on_engine(recipes, engine, "full", "run", launcher=launcher, eval_file=rows, max_steps=3, bf16=False)
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, rows), abs=1e-4)
    assert "cannot be continued under one process or DDP" in recipes.error(
        "full", eval_file=rows, max_steps=4, bf16=False
    )


def test_a_ddp_run_continues_on_one_process_with_the_same_rows_per_step(recipes, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.counting(32))
    flags = {"train_file": data, "eval_file": data, "per_device_train_batch_size": 8 // launch.WORLD, "bf16": False}
    on_engine(recipes, "ddp", "full", "run", signal_at=3, max_steps=7, **flags)
    resumed = recipes("full", max_steps=7, **flags)
    straight = recipes("full", "straight", max_steps=7, **{**flags, "per_device_train_batch_size": 8})
    ours, theirs = (load_file(run / "model.safetensors") for run in (resumed, straight))
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-4


def test_the_real_launcher_passes_a_stop_on_and_the_result_needs_no_package(recipes, rows):
    """With one process, `accelerate launch` dies of SIGTERM and leaves the recipe running."""
    run = recipes.root / "run"
    argv = recipes.command(eval_file=rows, max_steps=100_000, save_steps=20)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "-m", "hf_emonavi"]
    with subprocess.Popen([*launcher, *argv], stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (run / "checkpoint-20").exists():
            time.sleep(0.05)
        process.terminate()
        assert "Interrupted, and saved as" in process.communicate(timeout=300)[0]
    recipes(eval_file=rows, max_steps=steps_kept(run)[0] + 1)
    printed = subprocess.run([sys.executable, stock.__file__, rows, run], capture_output=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == pytest.approx([tiny.outcome(run)["eval_loss"]], abs=1e-5)
