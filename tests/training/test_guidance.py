import signal

import pytest

from hf_emonavi.recipes.loss_trainer import LossTrainer
from tests.support import stock, tiny
from tests.support.forks import signal_during
from tests.support.runs import history


@pytest.fixture
def memorises(tmp_path):
    """Random replies, so that whatever is learnt beyond their letters is of no use on other rows."""
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(8, seed=1))
    few = tiny.write_rows(tmp_path / "few.jsonl", tiny.noise(8))
    return {"train_file": few, "eval_file": held_out, "per_device_train_batch_size": 4, "max_steps": 100}


def test_a_run_of_fixed_length_goes_back_after_a_rise_and_resumes_exactly(recipes, memorises):
    run = recipes("full", "straight", **memorises)
    expected, looks = tiny.outcome(run), history(run, "eval_loss")
    assert "Back to the weights of step" in recipes.messages
    assert expected["eval_loss"] == pytest.approx(stock.held_out_loss(run, memorises["eval_file"]), abs=1e-5)
    assert expected["eval_loss"] < max(looks[1:])

    with pytest.MonkeyPatch.context() as patch:
        signal_during(30, signal.SIGTERM, patch.setattr)
        assert recipes.status("full", "broken", **memorises) == 128 + signal.SIGTERM
    # Evaluations that the user asks for change nothing either.
    assert tiny.outcome(recipes("full", "broken", **memorises, eval_steps=40)) == expected


@pytest.mark.parametrize("off", [{"optim_args": "brake=False"}, {"eval_strategy": "no"}, {"learning_rate": 1e-3}])
def test_it_is_off_without_the_brake_evaluations_or_the_automatic_rate(recipes, off):
    recipes("full", max_steps=1, **off)
    assert "guide the rate" not in recipes.messages


def test_a_classifier_is_not_guided(recipes, tmp_path):
    rows = [{"text": row["prompt"], "label": "ab"[at % 2]} for at, row in enumerate(tiny.counting(24))]
    recipes("full", train_file=tiny.write_rows(tmp_path / "labels.jsonl", rows), max_steps=1)
    assert "guide the rate" not in recipes.messages


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_no_row_is_scored_twice_and_a_new_adapter_does_not_wait_for_its_base(recipes, llama, rows, monkeypatch, recipe):
    events, score, learn = [], LossTrainer._score, LossTrainer._learn
    monkeypatch.setattr(LossTrainer, "_score", lambda *args: events.extend("s" * len(args[2])) or score(*args))
    monkeypatch.setattr(LossTrainer, "_learn", lambda *args, **given: events.append("l") or learn(*args, **given))
    run = recipes(recipe, eval_file=rows, max_steps=1)
    assert [len(scored) for scored in "".join(events).split("l")] == ([24, 76] if recipe == "lora" else [50, 50])
    results = tiny.read_json(run / "all_results.json")
    expected = [stock.held_out_loss(folder, rows) for folder in (llama, run)]
    assert [results["base_loss"], results["eval_loss"]] == pytest.approx(expected, abs=1e-5)


def test_persistent_workers_score_all_held_out_rows(recipes, rows):
    run = recipes("full", eval_file=rows, max_steps=1, dataloader_num_workers=1, dataloader_persistent_workers=True)
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, rows), abs=1e-5)
