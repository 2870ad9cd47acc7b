"""A result remembers how it was made, so every command reads rows and builds the model as its run did."""

import json
import math

import pytest

from tests.support import tiny
from tests.support.runs import history
from tests.support.tasks import preferences


def evaluated(recipes, *argv):
    return json.loads(recipes.other("eval", *argv, "--json"))


def test_the_columns_and_the_length_limit(recipes, tmp_path):
    rows = [row | {"corrected": row["response"], "response": "moon"} for row in tiny.counting(12)]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run = recipes(train_file=data, eval_file=data, response_column="corrected", max_length=10, max_steps=3)
    expected = tiny.read_json(run / "all_results.json")["eval_loss"]
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    for result in (run, tmp_path / "whole"):
        assert evaluated(recipes, result, "--eval_file", data)["result"]["loss"] == pytest.approx(expected, abs=1e-5)
    overridden = evaluated(recipes, run, "--eval_file", data, "--response_column", "response")
    assert overridden["result"]["loss"] != pytest.approx(expected, abs=0.01)
    assert "moon<eos>" not in recipes.other("data", data, "--model_name_or_path", run)
    assert tiny.outcome(recipes(train_file=data, eval_file=data, max_steps=4))["steps"] == 4


def test_the_quantization(recipes, rows, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = recipes(eval_file=rows, load_in_4bit=True, max_steps=3, **tiny.BOLD)
    results, printed = tiny.read_json(run / "all_results.json"), evaluated(recipes, run, "--eval_file", rows)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    folded = evaluated(recipes, tmp_path / "whole", "--eval_file", rows)["result"]["loss"]
    found = [printed["base"]["loss"], printed["result"]["loss"], folded]
    assert found == pytest.approx([results["base_loss"], results["eval_loss"], results["eval_loss"]], abs=1e-4)


def test_what_it_began_from_and_any_other_result(recipes, llama, tmp_path):
    first, pairs = (
        recipes(out="first", max_steps=5, **tiny.BOLD),
        tiny.write_rows(tmp_path / "a.jsonl", preferences(10)),
    )
    run = recipes(adapter=first, train_file=pairs, learning_rate=1e-12, max_steps=2)
    for base in ([], ["--base", first]):
        assert evaluated(recipes, run, "--eval_file", pairs, *base)["result"]["loss"] == pytest.approx(math.log(2))
    assert "is better" not in recipes.other("eval", run, "--eval_file", pairs)
    assert evaluated(recipes, run, "--eval_file", pairs, "--base", llama)["result"]["loss"] < 0.6


def test_preferences_begin_at_ln_2_on_a_model_with_dropout(recipes, gpt2, tmp_path):
    pairs = tiny.write_rows(tmp_path / "a.jsonl", preferences(10))
    run = recipes("full", model_name_or_path=gpt2, train_file=pairs, max_steps=1, logging_steps=1)
    assert history(run, "loss") == pytest.approx([math.log(2)], abs=1e-4)


@pytest.mark.parametrize("changed", [{"bf16": True}, {"neftune_noise_alpha": 5}, {"metric": "exact"}])
def test_a_run_does_not_go_on_with_a_setting_that_changes_it(recipes, changed):
    recipes(max_steps=1)
    assert f"--{next(iter(changed))}" in recipes.error(max_steps=2, **changed)
