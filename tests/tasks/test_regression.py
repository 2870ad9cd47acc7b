"""Labels of any offset and scale."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_emonavi.models.units import Units
from hf_emonavi.training import job
from tests.support import tasks, tiny
from tests.support.runs import history, run_the_cards_example, stage_flags

ADAM = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 6, "logging_steps": 1}


def rows(count, seed, offset, scale):
    return [row | {"label": offset + scale * (row["label"] - 5.6)} for row in tasks.scored(count, seed)]


def flags(tmp_path, kind, offset, scale):
    files = {
        "model_name_or_path": tiny.save_model(tmp_path / kind, kind),
        "train_file": tiny.write_rows(tmp_path / f"train{offset}.jsonl", rows(32, 0, offset, scale)),
        "eval_file": tiny.write_rows(tmp_path / f"held{offset}.jsonl", rows(7, 1, offset, scale)),
    }
    return tasks.without_dropout(files) | ADAM


def result(run, key="eval_loss"):
    return tiny.read_json(run / "all_results.json")[key]


def stock_loss(run, held_out):
    kind = AutoPeftModelForSequenceClassification if any(run.glob("adapter*")) else AutoModelForSequenceClassification
    model, tokenizer = kind.from_pretrained(run, num_labels=1).eval(), AutoTokenizer.from_pretrained(run)
    with torch.no_grad():
        return sum(tasks.scored_loss(model, tokenizer, row)[0].item() for row in held_out) / len(held_out)


@pytest.mark.parametrize(
    ("kind", "recipe", "offset", "scale"),
    [
        ("distilbert", "lora", 2017, 3),
        ("gpt2", "lora", 3e5, 1e5),
        ("gpt2", "full", 2017, 3),
        ("llama", "full", 0, 1e-3),
    ],
)
def test_labels_train_as_standard_ones_do_and_stock_tools_get_their_units(
    recipes, tmp_path, kind, recipe, offset, scale
):
    plain = recipes(recipe, "plain", **flags(tmp_path, kind, 1 if offset else 0.0, 1))
    run = recipes(recipe, **flags(tmp_path, kind, offset, scale))
    assert history(run, "loss") == pytest.approx(history(plain, "loss"), rel=0.01)
    assert result(run) == pytest.approx(result(plain) * scale**2, rel=0.01)
    assert stock_loss(run, rows(7, 1, offset, scale)) == pytest.approx(result(run), rel=0.01)


def test_years_keep_their_digits_in_bf16(recipes, tmp_path):
    exact = recipes(out="exact", **flags(tmp_path, "distilbert", 2017, 3))
    run = recipes(bf16=True, **flags(tmp_path, "distilbert", 2017, 3))
    assert result(run) == pytest.approx(result(exact), rel=0.1)
    more = recipes(out="more", adapter=run, bf16=True, **flags(tmp_path, "distilbert", 2017, 3))
    assert result(more, "base_loss") == pytest.approx(result(run), rel=0.03)
    recipes.other("merge", run, "--fold", "--dtype", "bfloat16", "--output_dir", tmp_path / "whole", status=1)
    assert "Leave out --dtype" in recipes.messages


def test_a_model_with_no_bias_has_the_offset_in_its_card_its_fold_and_the_commands(recipes, tmp_path):
    run, whole = recipes(**(given := flags(tmp_path, "llama", 2017, 3))), tmp_path / "whole"
    assert "any other tool must too" in recipes.messages
    assert result(run) < 10 * 3**2
    recipes.other("merge", run, "--fold", "--output_dir", whole)
    answers = []
    for folder in (run, whole):
        run_the_cards_example(folder)
        answers.append(float(recipes.capsys.readouterr().out))
    answers += [
        float(recipes.other("generate", one, "--prompt", "Some text.")) for one in (whole, run / "checkpoint-6")
    ]
    assert answers == pytest.approx([answers[0]] * 4, abs=0.01)
    assert abs(answers[0] - 2017) < 20
    scored = json.loads(recipes.other("eval", run, "--eval_file", given["eval_file"], "--json"))
    assert scored["result"]["loss"] == pytest.approx(result(run), rel=1e-3)


@pytest.mark.parametrize(("kind", "recipe"), [("distilbert", "full"), ("gpt2", "lora"), ("llama", "lora")])
def test_a_trained_head_goes_on_from_its_own_answers(recipes, tmp_path, kind, recipe):
    first = recipes(recipe, "first", **(given := flags(tmp_path, kind, 2017, 3)))
    given |= {"adapter" if recipe == "lora" else "model_name_or_path": first}
    second = recipes(recipe, **given | {"train_file": tiny.write_rows(tmp_path / "more.jsonl", rows(32, 2, 2018, 2))})
    assert result(second, "base_loss") == pytest.approx(result(first), rel=0.01)


def test_a_stacked_stage_goes_on_from_the_last_ones_answers(recipes, tmp_path):
    given = {key: str(value) for key, value in flags(tmp_path, "gpt2", 2017, 3).items() if key not in ADAM}
    stages = [{"name": name, "method": "lora"} for name in ("one", "two")]
    run = recipes(**stage_flags(recipes, stages, **given), model_name_or_path=None)
    assert result(run / "two", "base_loss") == pytest.approx(result(run / "one"), rel=0.01)
    assert stock_loss(run / "two", rows(7, 1, 2017, 3)) == pytest.approx(result(run / "two"), rel=0.01)


def test_a_head_that_was_trained_in_other_units_is_moved_to_the_labels(recipes, tmp_path):
    first = recipes("full", "first", **flags(tmp_path, "distilbert", 0, 1))
    second = recipes("full", **flags(tmp_path, "distilbert", 2017, 3) | {"model_name_or_path": first})
    assert result(second) < 10 * 3**2


def test_a_run_that_began_on_raw_labels_goes_on_with_them(recipes, tmp_path, monkeypatch):
    given = flags(tmp_path, "distilbert", 7, 2) | {"lr_scheduler_type": "constant"}
    with monkeypatch.context() as release:
        release.setattr(job, "standardised", lambda task, *_: task)
        whole = recipes(out="whole", save_steps=3, **given)
    run = tmp_path / "run"
    shutil.copytree(whole / "checkpoint-3", run / "checkpoint-3")
    marker = tiny.read_json(path := run / "checkpoint-3/emonavi_checkpoint.json")
    assert Units(**marker["run"].pop("units")) == Units()
    path.write_text(json.dumps(marker))
    assert result(recipes(**given)) == pytest.approx(result(whole))


def test_a_result_that_loses_to_the_mean_is_not_called_better(recipes, tmp_path):
    run = recipes("full", **flags(tmp_path, "llama", 2, 1) | {"max_steps": 2, "learning_rate": 3e-4})
    assert result(run) < result(run, "base_loss")
    assert "no better than always giving the mean" in result(run, "verdict")
