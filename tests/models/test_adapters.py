"""Going on from an adapter, training some blocks, a shard of the data, and a 4-bit base."""

import pytest
import torch
from safetensors.torch import load_file

from hf_emonavi.training.job import Stage, prepare
from tests.support import stock, tiny
from tests.support.runs import history


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_an_adapter_goes_on_from_its_own_loss(recipes, rows, recipe):
    first = recipes(out="first", max_steps=8, lora_r=4, eval_file=rows)
    run = recipes(recipe, model_name_or_path=None, adapter=first, max_steps=8, eval_on_start=True, eval_file=rows)
    before, *_, after = history(run, "eval_loss")
    assert after < before == pytest.approx(tiny.outcome(first)["eval_loss"], abs=1e-5)
    assert stock.held_out_loss(run, rows) == pytest.approx(after, abs=1e-5)
    assert "1. Run first trained a new adapter of rank 4" in (run / "README.md").read_text()


def test_what_conflicts_with_an_adapter_is_refused(recipes, tmp_path):
    first = recipes(out="first", max_steps=1, lora_r=4)
    assert "--lora_r 8 conflicts with the adapter, which has 4" in recipes.error(adapter=first, lora_r=8)
    assert "--lora_target_modules" in recipes.error(adapter=first, lora_target_modules="q_proj")
    other = tiny.save_model(tmp_path / "other", seed=1)
    assert "is for another model" in recipes.error(adapter=first, model_name_or_path=other)
    assert "give it as --adapter" in recipes.error(model_name_or_path=first)
    assert "holds the adapter to be trained" in recipes.error(out="first", adapter=first, overwrite_output_dir=True)
    recipes(adapter=first, lora_r=4, lora_target_modules="all-linear", max_steps=1)


def test_no_weight_to_train_is_an_error(recipes):
    assert "no weight to train" in recipes.error(lora_target_modules="layers.0.mlp.up_proj", blocks="top 1")


@pytest.mark.parametrize(("blocks", "number"), [("top 1", 1), ("0", 0)])
def test_only_the_chosen_blocks_change(recipes, llama, blocks, number):
    before, after = (load_file(f / "model.safetensors") for f in (llama, recipes("full", blocks=blocks, max_steps=2)))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if f"layers.{number}." in name}


def test_shards_part_the_training_rows_and_share_the_held_out_ones(recipes, llama, rows):
    values = {"model_name_or_path": str(llama), "train_file": [str(rows)], "use_cpu": True}
    whole, *parts = (
        prepare("lora", values | {"shard": shard}, Stage()).corpus for shard in (None, "1/3", "2/3", "3/3")
    )
    assert sorted(ids for part in parts for ids in part.train["input_ids"]) == sorted(whole.train["input_ids"])
    assert all(part.held_out["input_ids"][:] == whole.held_out["input_ids"][:] for part in parts)


def test_a_4bit_base_trains_an_adapter_that_loads_on_the_plain_one(recipes, rows, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer, calls = bitsandbytes.nn.Linear4bit, []
    forward = layer.forward
    # Whatever this CPU has. The oldest bitsandbytes does not ask.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True, raising=False)
    monkeypatch.setattr(layer, "forward", lambda self, x: calls.append(self) or forward(self, x))
    run = recipes(load_in_4bit=True, max_steps=15, **tiny.BOLD, eval_on_start=True, eval_file=rows)
    before, *_, after = history(run, "eval_loss")
    assert len(set(calls)) == 2 * 14  # In training, and in the result as it is loaded again.
    assert after < 0.9 * before
    assert stock.held_out_loss(run, rows) == pytest.approx(after, rel=0.1)
