import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_emonavi.models import adapters, whole_models
from tests.support import stock, tiny
from tests.support.runs import foreign, history, scores_by_the_cards_own_example

UNLIKE = [
    {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "up_proj"]},
    {"r": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    {
        "r": 3,
        "target_modules": "all-linear",
        "rank_pattern": {"v_proj": 1},
        "alpha_pattern": {"layers.0.mlp.up_proj": 20},
    },
    {"r": 2, "target_modules": ["embed_tokens", "q_proj"]},
]


def updates(base, folder):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    return {name: layer.get_delta_weight("default").detach() for name, layer in layers.items()}


@pytest.mark.parametrize("weights", [None, [1, 0, 0, 0], [-1, 0.5, 2, -0.25]])
def test_the_update_is_the_weighted_sum_of_unlike_adapters(recipes, llama, tmp_path, weights):
    folders = [foreign(llama, tmp_path / str(seed), seed, **config) for seed, config in enumerate(UNLIKE)]
    recipes.other("merge", *folders, "--output_dir", tmp_path / "sum", *(["--weights", *weights] if weights else []))
    parts, merged = [updates(llama, folder) for folder in folders], updates(llama, tmp_path / "sum")
    assert merged.keys() == set().union(*parts)
    for name, update in merged.items():
        terms = [weight * part[name] for part, weight in zip(parts, weights or [0.25] * 4, strict=True) if name in part]
        torch.testing.assert_close(update, sum(terms), atol=1e-5, rtol=0)


@pytest.mark.parametrize("flags", [[], ["--fold"], ["--rank", 16]])
def test_one_adapter_keeps_its_loss(recipes, gpt2, rows, tmp_path, flags):
    run = recipes(model_name_or_path=gpt2, max_steps=5, eval_file=rows)
    recipes.other("merge", run, "--output_dir", tmp_path / "sum", *flags)
    assert (tmp_path / "sum/adapter_config.json").exists() != ("--fold" in flags)
    assert stock.held_out_loss(tmp_path / "sum", rows) == pytest.approx(tiny.outcome(run)["eval_loss"], abs=1e-5)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 12), st.integers(1, 12))
def test_a_cut_is_the_best_of_its_rank_and_its_error_is_true(rows, columns, rank, kept):
    torch.manual_seed(0)
    layer = adapters.Factors(torch.randn(rank, columns), torch.randn(rows, rank), False)
    layers, error = adapters.cut({"x": layer}, kept)
    update = layer.b @ layer.a
    assert len(layers["x"].a) <= kept
    assert error == pytest.approx(float((update - layers["x"].b @ layers["x"].a).norm() / update.norm()), abs=1e-5)
    assert error == pytest.approx(float(torch.linalg.svdvals(update)[kept:].norm() / update.norm()), abs=1e-5)


@pytest.mark.parametrize(
    "option", [{"use_dora": True}, {"lora_bias": True}, {"bias": "all"}, {"init_lora_weights": "pissa"}]
)
def test_an_adapter_that_is_no_plain_product_is_refused_by_the_options_name(recipes, gpt2, tmp_path, option):
    folder = foreign(gpt2, tmp_path / "a", fan_in_fan_out=True, **option)
    recipes.other("merge", folder, "--output_dir", tmp_path / "sum", status=1)
    assert f"has {next(iter(option))}=" in recipes.messages


@pytest.mark.parametrize("recipe", ["lora", "full", "foreign"])
def test_unlike_bases_are_refused(recipes, llama, tmp_path, recipe):
    bases = {"a": llama, "b": tiny.save_model(tmp_path / "other", seed=1)}
    runs = [
        foreign(base, tmp_path / name)
        if recipe == "foreign"
        else recipes(recipe, name, model_name_or_path=base, max_steps=1)
        for name, base in bases.items()
    ]
    recipes.other("merge", *runs, "--output_dir", tmp_path / "sum", status=1)
    assert "unlike base models" in recipes.messages


def test_runs_from_other_machines_merge_train_on_and_merge_again(recipes, rows, tmp_path):
    halves = [recipes(out=f"half{i}", shard=f"{i}/2", max_steps=4, lora_r=2 * i, eval_file=rows) for i in (1, 2)]
    config = halves[0] / "adapter_config.json"
    config.write_text(json.dumps(tiny.read_json(config) | {"base_model_name_or_path": "/elsewhere/model"}))
    recipes.other("merge", *halves, "--output_dir", tmp_path / "sum")
    further = recipes(out="further", adapter=tmp_path / "sum", max_steps=4, eval_on_start=True, eval_file=rows)
    before, *_, after = history(further, "eval_loss")
    assert after < before == pytest.approx(stock.held_out_loss(tmp_path / "sum", rows), abs=1e-5)
    recipes.other("merge", further, halves[1], "--output_dir", tmp_path / "again", "--rank", 3)
    assert "cut to rank 3 with a relative error of" in recipes.messages
    card = (tmp_path / "again/README.md").read_text()
    assert [line.split()[1:3] for line in card.splitlines() if line[:1].isdigit()] == [
        *(["Run", "half1"], ["Run", "half2"], ["Merge", "sum:"], ["Run", "further"], ["Merge", "again:"])
    ]
    assert str(tmp_path) not in card


@pytest.mark.parametrize("shard_bytes", [whole_models.SHARD_BYTES, 30_000])
def test_whole_models_are_averaged(recipes, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(whole_models, "SHARD_BYTES", shard_bytes)
    runs = [recipes("full", str(steps), max_steps=steps) for steps in (2, 4)]
    recipes.other("merge", *runs, "--weights", 1, 1, "--output_dir", tmp_path / "sum", status=1)
    assert "must sum to 1" in recipes.messages
    recipes.other("merge", *runs, "--weights", 0.25, 0.75, "--output_dir", tmp_path / "sum")
    one, other = (load_file(run / "model.safetensors") for run in runs)
    for name, tensor in stock.load(tmp_path / "sum").state_dict().items():
        torch.testing.assert_close(tensor, 0.25 * one[name] + 0.75 * other[name])
    assert (tmp_path / "sum/model.safetensors").exists() == (shard_bytes > 30_000)


@pytest.mark.parametrize("flags", [[], ["--fold"]])
def test_classifiers_merge_with_their_heads_and_names(recipes, tmp_path, flags):
    files = {"train_file": tiny.write_rows(tmp_path / "a.jsonl", tiny.labelled(30)), "max_steps": 5}
    run = recipes(model_name_or_path=tiny.save_model(tmp_path / "model", "distilbert"), **files)
    recipes.other("merge", run, run, "--output_dir", tmp_path / "sum", *flags)
    assert scores_by_the_cards_own_example(tmp_path / "sum") == pytest.approx(
        scores_by_the_cards_own_example(run), abs=1e-5
    )


def test_a_merge_overwrites_nothing_unasked(recipes, llama, tmp_path):
    one, other = foreign(llama, tmp_path / "a"), tmp_path / "b"
    recipes.other("merge", foreign(llama, tmp_path / "c", 1), "--output_dir", other)
    before = tiny.snapshot(tmp_path)
    recipes.other("merge", one, "--output_dir", other, status=1)
    recipes.other("merge", one, "--output_dir", one, "--overwrite_output_dir", status=1)
    recipes.other("merge", one, "--output_dir", tmp_path / "c", "--overwrite_output_dir", status=1)
    assert tiny.snapshot(tmp_path) == before
    recipes.other("merge", one, "--output_dir", other, "--overwrite_output_dir")
    torch.testing.assert_close(updates(llama, other), updates(llama, one))
