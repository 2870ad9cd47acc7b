"""An unfinished run can be used, finished by hand and continued, and the advice that says so works."""

import json
import re
import shlex
import signal

import pytest

from hf_emonavi.cli.train import LEARNT_NOTHING
from hf_emonavi.training.trainer import RecipeTrainer
from tests.support import stock, tiny
from tests.support.forks import signal_during
from tests.support.runs import history


def advice(recipes, opening):
    program, *words = shlex.split(re.search(f"{opening}: (.*)", recipes.messages)[1])
    assert program == "emonavi"
    return words


def test_the_best_weights_so_far_are_evaluated_and_finished_and_the_run_still_goes_on(recipes, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(8, seed=1))
    flags = {"train_file": tiny.write_rows(tmp_path / "few.jsonl", tiny.noise(8)), "eval_file": held_out, **tiny.BOLD}
    flags |= {"max_steps": 30, "eval_steps": 3, "load_best_model_at_end": True}
    straight, run = recipes("full", "straight", **flags), tmp_path / "a run"
    with pytest.MonkeyPatch.context() as patch:
        signal_during(25, signal.SIGINT, patch.setattr)
        assert recipes.status("full", run.name, overwrite_output_dir=True, **flags) == 128 + signal.SIGINT
    go_on, finish = advice(recipes, "To go on from here"), advice(recipes, "the best weights so far")
    best = min(history(straight, "eval_loss")[1:9])
    assert best < history(straight, "eval_loss")[8]

    printed = json.loads(recipes.other("eval", run, "--eval_file", held_out, "--json"))
    assert printed["result"]["loss"] == pytest.approx(best, abs=1e-5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RecipeTrainer, "training_step", None)
        recipes.other(*finish)
    results = tiny.read_json(run / "all_results.json")
    assert [results["eval_loss"], stock.held_out_loss(run, held_out)] == pytest.approx([best, best], abs=1e-5)
    assert (results["steps"], (run / "README.md").is_file(), (run / "report.html").is_file()) == (25, True, True)

    recipes.other(*go_on)
    assert "Continuing from" in recipes.messages
    assert tiny.outcome(run) == tiny.outcome(straight)


def test_the_advice_after_a_time_limit_deletes_nothing(recipes):
    recipes(max_steps=4, time_limit="0.001s", overwrite_output_dir=True)
    recipes.other(*advice(recipes, "To go on from here"))
    assert tiny.read_json(recipes.root / "run/all_results.json")["steps"] == 2


def test_the_advice_after_a_good_run_works(recipes):
    recipes(out="a run", max_steps=10, **tiny.BOLD)
    fold, ask = advice(recipes, "To serve it"), ["generate", *advice(recipes, "Try it")[1:2], "--prompt", "say"]
    recipes.other(*fold)
    assert recipes.other(*ask) == recipes.other("generate", fold[-1], *ask[2:])


def test_a_run_that_learnt_nothing_says_so_last_with_no_advice_and_a_status_of_its_own(recipes):
    assert recipes.status(max_steps=10, learning_rate=0) == LEARNT_NOTHING
    assert "cannot tell them apart" in recipes.messages.splitlines()[-1]
    assert "To serve it" not in recipes.messages
    assert tiny.read_json(recipes.root / "run/all_results.json")["learnt"] is False


def test_a_folder_with_no_run_is_named(recipes, tmp_path):
    recipes.other("finish", tmp_path, status=1)
    assert f"{tmp_path} holds no run" in recipes.messages
