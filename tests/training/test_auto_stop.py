import itertools
import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.training import schedule
from tests.support import stock, tiny
from tests.support.corpora import corpus_of
from tests.support.forks import signal_during
from tests.support.runs import history


@pytest.fixture
def overfits(noise):
    return {"train_file": noise, "per_device_train_batch_size": 4, **tiny.BOLD}


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_with_no_length_a_run_stops_by_itself_and_leaves_its_best_model(recipes, overfits, tmp_path, recipe):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(8, seed=1))
    run = recipes(recipe, eval_file=held_out, **overfits)
    results = tiny.read_json(run / "all_results.json")
    assert results["result_step"] < results["steps"]
    assert results["epoch"] < schedule.MAX_EPOCHS
    assert history(run, "eval_loss")[-1] > results["eval_loss"] == pytest.approx(min(history(run, "eval_loss")))
    assert results["eval_loss"] == pytest.approx(stock.held_out_loss(run, held_out), abs=1e-5)
    assert results["stop_reason"].startswith("Stopped automatically")
    assert results["stop_reason"] in recipes.messages
    assert results["stop_reason"] in (run / "README.md").read_text()


def test_an_interrupted_run_stops_at_the_same_step_for_the_same_reason(recipes, overfits):
    expected = tiny.outcome(recipes("full", "straight", **overfits))
    # After the best step, between evaluations; then on the step of the stop itself. The folder moves each time.
    for step, name, next_name in [(expected["steps"] - 3, "a", "b"), (expected["steps"], "b", "c")]:
        with pytest.MonkeyPatch.context() as patch:
            signal_during(step, signal.SIGTERM, patch.setattr)
            assert recipes.status("full", name, **overfits) == 128 + signal.SIGTERM
        shutil.move(recipes.root / name, recipes.root / next_name)
    assert tiny.outcome(recipes("full", "c", **overfits)) == expected


def test_a_given_length_is_trained_in_full_even_after_an_automatic_stop(recipes, overfits):
    steps = tiny.outcome(recipes("full", **overfits))["steps"] + 5
    extended = tiny.outcome(recipes("full", max_steps=steps, load_best_model_at_end=False, **overfits))
    assert extended["steps"] == extended["result_step"] == steps
    assert extended == tiny.outcome(recipes("full", "straight", max_steps=steps, **overfits))


def test_the_ceiling_ends_a_run_that_still_improves(recipes, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_EPOCHS", 3)
    run = recipes()
    assert "the ceiling of 3 epochs" in (run / "README.md").read_text()
    assert tiny.outcome(run)["result_step"] == 15


def test_a_large_eval_file_is_sampled_while_training_and_whole_in_the_result(recipes, overfits, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.noise(60, seed=1))
    run = recipes("full", eval_file=held_out, **overfits)
    assert "60 held out, of which 16 are evaluated" in recipes.messages
    assert tiny.outcome(run)["eval_loss"] == pytest.approx(stock.held_out_loss(run, held_out), abs=1e-5)


def test_no_held_out_prompt_is_trained_on(tmp_path):
    rows = [{**row, "response": word} for word in tiny.WORDS[:5] for row in tiny.counting(30)]
    tokenizer = tiny.make_tokenizer()
    corpus = corpus_of(tokenizer, train_file=[tiny.write_rows(tmp_path / "a.jsonl", rows)])
    trained, held = (
        {tokenizer.decode(ids).split("\n")[0] for ids in part["input_ids"]} for part in (corpus.train, corpus.held_out)
    )
    assert (len(trained), len(held), trained & held) == (26, 4, set())


@given(st.integers(1, 300), st.integers(1, 100_000))
def test_evaluations_keep_their_distance_and_a_longer_run_has_the_same_ones(gap, last):
    steps = list(schedule.evaluation_steps(gap, gap, last))
    assert all(gap <= later - step <= max(gap, step / 5) for step, later in itertools.pairwise([0, *steps]))
    assert steps == [step for step in schedule.evaluation_steps(gap, gap, 2 * last) if step <= last]
