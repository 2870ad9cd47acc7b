import signal

import pytest

from tests.recipes import stock, tiny
from tests.recipes.test_resume import signal_during
from tests.recipes.test_training import history


@pytest.fixture
def memorises(tmp_path):
    """Random replies, so that whatever is learnt beyond their letters is of no use on other rows."""
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(8, seed=1))
    few = tiny.write_rows(tmp_path / "few.jsonl", tiny.noise(8))
    return {"train_file": few, "eval_file": held_out, "per_device_train_batch_size": 4, "max_steps": 100}


def test_a_run_of_fixed_length_goes_back_after_a_rise_and_resumes_exactly(recipes, memorises):
    run = recipes("full", "straight", **memorises)
    expected, looks = tiny.outcome(run), history(run, "eval_loss")
    assert "Going on from the weights of step" in recipes.messages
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
