"""`--metric`, and the exact match that comes with the loss."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_emonavi
from hf_emonavi.training.judges import JUDGES, word_errors
from hf_emonavi.training.scoring import Scorer
from tests.support import tiny
from tests.support.runs import history


@pytest.mark.parametrize(
    ("metric", "answer", "wanted", "right"),
    [
        ("exact", " a b\n", "a b", True),
        ("exact", "A b", "a b", False),
        ("number", "3 + 4 gives 1,200.50.", "#### 1200.5", True),
        ("number", "7-2", "-2", False),
        ("number", "none", "0", False),
        ("json", 'Here: {"b": [1.0], "a": null}', '{"a": null, "b": [1]}', True),
        ("json", '{"a": [2, 1]}', '{"a": [1, 2]}', False),
        ("json", '{"a": 1', '{"a": 1}', False),
    ],
)
def test_the_built_in_metrics(metric, answer, wanted, right):
    assert JUDGES[metric].score(answer, wanted, {}) == (right, 1)


@given(*[st.lists(st.sampled_from("abc"), max_size=6).map(" ".join)] * 3)
def test_word_errors_are_a_distance(one, two, three):
    def distance(first, second):
        return word_errors(first, second)[0]

    assert (distance(one, two) == 0) == (one == two)
    assert distance(one, two) == distance(two, one) <= distance(one, three) + distance(three, two)
    assert word_errors(f"{one} z {two}", f"{one} {two}") == (1, len(one.split() + two.split()))


def echoes(count, seed=0):
    """Each reply is its prompt's first word, which a tiny model learns for some rows and not for others."""
    rows = enumerate(tiny.counting(count, seed))
    return [{"prompt": row["prompt"], "response": row["prompt"].split()[1], "id": at} for at, row in rows]


def test_the_exact_match_of_all_rows_is_that_of_greedy_answers_and_generates_none(recipes, tmp_path, monkeypatch):
    train, held = (tiny.write_rows(tmp_path / f"{n}.jsonl", echoes(n, seed=n)) for n in (90, 40))
    monkeypatch.setattr(Scorer, "_generate", None)
    run = recipes("full", train_file=train, eval_file=held, max_steps=30, **tiny.BOLD)
    printed = recipes.other("generate", run, "--prompts_file", held, "--max_new_tokens", 4).splitlines()
    pairs = zip(map(json.loads, printed), echoes(40, seed=40), strict=True)
    share = sum(answer["response"] == row["response"] for answer, row in pairs) / 40
    assert 0 < share < 1
    assert tiny.read_json(run / "all_results.json")["eval_exact_match"] == pytest.approx(share)


def test_a_function_gets_the_users_own_rows_and_chooses_the_weights(recipes, llama, tmp_path):
    """It likes wrong answers, so the weights that it keeps are not those with the lowest loss."""
    rows, seen = [row | {"response": "red"} for row in echoes(24)], []

    def contrary(answer, row):
        seen.append(row)
        return float(answer != "red")

    settings = {"output_dir": tmp_path / "run", "max_steps": 12, "eval_steps": 1, "load_best_model_at_end": True}
    run = hf_emonavi.finetune(llama, rows, "full", eval_file=rows[:6], metric=contrary, **settings, **tiny.BOLD)
    assert {json.dumps(row) for row in seen} == set(map(json.dumps, rows[:6]))
    assert run.metrics["eval_metric"] > 0.5 > history(run.path, "eval_metric")[-1]
    assert run.metrics["eval_loss"] > history(run.path, "eval_loss")[-1]


def test_eval_takes_a_function_from_a_file(recipes, llama, tmp_path):
    (tmp_path / "mine.py").write_text("def by_id(answer, row):\n    return row['id']\n")
    held = tiny.write_rows(tmp_path / "a.jsonl", echoes(5))
    printed = recipes.other("eval", llama, "--eval_file", held, "--metric", f"{tmp_path}/mine.py:by_id", "--json")
    assert json.loads(printed)["result"]["metric"] == 2


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("bleu", "--metric must be exact, number, json, wer, or FILE.py:NAME"),
        ("number", "has no number"),
        (lambda answer, row: row["missing"], r"failed on the answer .* KeyError\('missing'\)"),
        (lambda answer, row: math.nan, "it returned nan"),
    ],
)
def test_a_metric_that_cannot_work_fails_before_the_first_step(recipes, llama, rows, tmp_path, metric, cause):
    with pytest.raises(hf_emonavi.UserError, match=cause):
        hf_emonavi.finetune(llama, rows, metric=metric, output_dir=tmp_path / "run", save_steps=1)
    assert not list(tmp_path.glob("run/checkpoint-*"))
