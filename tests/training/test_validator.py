"""Which weights a run keeps, and what it scores on the way."""

import signal

import pytest

from hf_emonavi.training.scoring import Scorer
from hf_emonavi.training.trainer import RecipeTrainer
from tests.support import stock, tiny
from tests.support.forks import signal_during
from tests.support.runs import history


@pytest.fixture
def memorises(tmp_path):
    """The held-out replies have words that training makes ever less likely."""
    unlike = [row | {"response": row["response"].upper()} for row in tiny.noise(8, seed=1)]
    flags = {"train_file": tiny.write_rows(tmp_path / "few.jsonl", tiny.noise(8)), "per_device_train_batch_size": 4}
    return flags | {"eval_file": tiny.write_rows(tmp_path / "held.jsonl", unlike), "max_steps": 40}


def test_a_run_of_fixed_length_that_overfits_keeps_its_best_and_resumes_exactly(recipes, memorises):
    run = recipes("full", "straight", **memorises)
    expected, losses = tiny.outcome(run), history(run, "eval_loss")
    assert expected["result_step"] < expected["steps"] == 40
    assert losses[-1] > expected["eval_loss"] == pytest.approx(min(losses[1:]))
    assert expected["eval_loss"] == pytest.approx(stock.held_out_loss(run, memorises["eval_file"]), abs=1e-5)

    with pytest.MonkeyPatch.context() as patch:
        signal_during(expected["result_step"] + 1, signal.SIGTERM, patch.setattr)
        assert recipes.status("full", "broken", **memorises) == 128 + signal.SIGTERM
    assert tiny.outcome(recipes("full", "broken", **memorises)) == expected


@pytest.mark.parametrize("last", [{"load_best_model_at_end": False}, {"eval_strategy": "no"}, tiny.BOLD])
def test_the_last_weights_are_kept_if_asked_for_or_with_a_rate_that_is_set(recipes, memorises, last):
    run = recipes("full", **memorises | last)
    assert (tiny.outcome(run)["result_step"], len(history(run, "eval_loss"))) == (40, 2)


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_the_base_is_scored_before_the_first_step_and_that_outlives_an_interruption(
    recipes, llama, rows, monkeypatch, recipe
):
    events, score, learn = [], Scorer.rows, RecipeTrainer._learn
    monkeypatch.setattr(Scorer, "rows", lambda *args: events.append(len(args[1])) or score(*args))
    monkeypatch.setattr(RecipeTrainer, "_learn", lambda *args: events.append("learn") or learn(*args))
    with monkeypatch.context() as patch:
        signal_during(1, signal.SIGINT, patch.setattr)
        assert recipes.status(recipe, eval_file=rows, max_steps=2) == 128 + signal.SIGINT
    run = recipes(recipe, eval_file=rows, max_steps=2, time_limit="1h")
    assert events == [50, "learn", "learn", 16, 8, 50]  # The validation rows, the check of the files, and the result.
    results = tiny.read_json(run / "all_results.json")
    expected = [stock.held_out_loss(folder, rows) for folder in (llama, run)]
    assert [results["base_loss"], results["eval_loss"]] == pytest.approx(expected, abs=1e-5)


def test_ten_rows_leave_better_weights_than_they_began_with(recipes, tmp_path):
    texts = [{"text": row["prompt"]} for row in tiny.counting(10)]
    assert recipes.status(train_file=tiny.write_rows(tmp_path / "a.jsonl", texts)) == 0
    results = tiny.read_json(tmp_path / "run/all_results.json")
    before, *during = history(tmp_path / "run", "eval_loss")
    assert results["eval_loss"] == pytest.approx(min(during))
    assert results["eval_loss"] < before - 0.1


def test_a_loaders_workers_change_nothing(recipes):
    run = recipes("full", max_steps=2, dataloader_num_workers=1, dataloader_persistent_workers=True)
    assert tiny.outcome(run) == tiny.outcome(recipes("full", "plain", max_steps=2))
