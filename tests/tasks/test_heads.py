"""Heads that are trained already, heads on decoders, and heads that learn nothing."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tasks, tiny
from tests.support.runs import run_the_cards_example


def with_head(path, outputs):
    AutoModelForSequenceClassification.from_pretrained(
        tiny.save_model(path, "bert"), num_labels=outputs
    ).save_pretrained(path)
    return path


def test_a_reranker_keeps_its_one_output(recipes, tmp_path):
    rows = [row | {"label": int(row["label"] == "colour")} for row in tasks.pairs(24)]
    base, data = with_head(tmp_path / "model", 1), tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    run = recipes(model_name_or_path=base, train_file=data, eval_file=data, max_steps=3)
    results, tokenizer = tiny.read_json(run / "all_results.json"), AutoTokenizer.from_pretrained(base)
    inputs = tokenizer(*([row[key] for row in rows] for key in ("premise", "hypothesis")), padding=True)
    models = {
        "base": AutoModelForSequenceClassification.from_pretrained(base),
        "eval": run_the_cards_example(run)["model"],
    }
    for side, model in models.items():
        logits, labels = model.eval()(**inputs.convert_to_tensors("pt")).logits, [[float(r["label"])] for r in rows]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels))
        assert results[f"{side}_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert recipes.other("generate", run, "--prompt", "red", "--pair", "blue") in ("0\n", "1\n")


def test_the_loss_of_a_trained_head_is_said(recipes, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(24))
    recipes(model_name_or_path=with_head(tmp_path / "model", 2), train_file=data, max_steps=1)
    assert "The trained head has 2 outputs and the data needs 3" in recipes.messages


@pytest.mark.parametrize(("recipe", "pad"), [("lora", None), ("lora", 1), ("full", None)])
def test_a_decoders_classifier_gives_a_padded_row_what_it_gets_alone(recipes, tmp_path, recipe, pad):
    base = tiny.save_model(tmp_path / "model", "gpt2")
    changes = {"config": {"pad_token_id": pad}, "tokenizer_config": {"pad_token": None, "padding_side": "left"}}
    for name, change in changes.items():
        (base / f"{name}.json").write_text(json.dumps(tiny.read_json(base / f"{name}.json") | change))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(24))
    names = run_the_cards_example(recipes(recipe, model_name_or_path=base, train_file=data, max_steps=1))

    def logits(texts):
        return names["model"].eval()(**names["tokenizer"](texts, padding=True, return_tensors="pt")).logits

    torch.testing.assert_close(logits(["red", "cat dog owl one"])[:1], logits(["red"]), atol=1e-5, rtol=0)


def test_a_classifier_that_only_learns_the_commonest_class_is_not_called_better(recipes, tmp_path):
    rows = [{"text": "red" + " red" * (at // 8), "label": "rare" if at % 8 == 0 else "usual"} for at in range(80)]
    data, base = tiny.write_rows(tmp_path / "rows.jsonl", rows), tiny.save_model(tmp_path / "model", "distilbert")
    run = recipes("full", model_name_or_path=base, train_file=data, eval_file=data, max_steps=12, **tiny.BOLD)
    results = tiny.read_json(run / "all_results.json")
    assert results["eval_loss"] < results["base_loss"]
    assert "no better than always giving the commonest class" in results["verdict"]
    assert "To serve it" not in recipes.messages and "Try it" not in recipes.messages
