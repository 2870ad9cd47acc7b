"""Faults that are planted in the files, and that no other code knows of."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_emonavi.runs import checkpoints
from tests.support import architectures, tasks, tiny
from tests.support.runs import foreign


def swap_weights(folder):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file({name: value.flip(0) if "o_proj" in name else value for name, value in tensors.items()}, path)


def change_config(folder):
    config = tiny.read_json(folder / "config.json")
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "tanh"}))


def change_tokenizer(folder):
    tokenizer = tiny.read_json(folder / "tokenizer.json")
    tokenizer["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def plant(monkeypatch, owner, name, fault):
    """After a function whose second argument is the folder that it writes."""
    write = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda first, folder: (write(first, folder), fault(folder)))


FAULTS = [(swap_weights, "had a loss of"), (change_config, "had a loss of"), (change_tokenizer, "other tokens")]


@pytest.mark.parametrize(("fault", "said"), FAULTS)
def test_a_run_whose_files_are_another_model_fails_and_keeps_them(recipes, tmp_path, monkeypatch, fault, said):
    plant(monkeypatch, checkpoints, "move_model", fault)
    assert said in recipes.error("full", max_steps=2)
    assert (tmp_path / "run/model.safetensors").is_file()


@pytest.mark.parametrize(("fault", "said"), FAULTS)
def test_a_fold_whose_files_are_another_model_fails_and_keeps_them(recipes, tmp_path, monkeypatch, fault, said):
    run = recipes(max_steps=2)
    plant(monkeypatch, PreTrainedModel, "save_pretrained", fault)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole", status=1)
    assert said in recipes.messages
    assert (tmp_path / "whole/model.safetensors").is_file()


@pytest.mark.parametrize("task", tasks.CASES)
def test_a_fold_of_any_task_is_checked_even_with_no_held_out_rows(recipes, tmp_path, task):
    run = recipes(max_steps=1, **tasks.files(tmp_path, task))
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "with")
    assert not (tmp_path / "with/emonavi_examples.json").exists()
    (run / "emonavi_examples.json").unlink()
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "without")


def test_a_mixture_of_experts_that_reports_its_routing_trains_and_saves(recipes, tmp_path):
    base = architectures.save(tmp_path / "model", "qwen3_moe")
    (base / "config.json").write_text(json.dumps(tiny.read_json(base / "config.json") | {"output_router_logits": True}))
    run = recipes("full", model_name_or_path=base, max_steps=2, eval_answers=2)
    recipes.other("generate", run, "--prompt", "say red", "--max_new_tokens", 4)


@pytest.mark.parametrize("command", ["lora", "merge"])
def test_a_disk_that_fills_at_the_tokenizer_is_named(recipes, tmp_path, monkeypatch, llama, command):
    def fail(*_, **__):
        raise Exception("No space left on device (os error 28)")  # As the tokenizers library does.

    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", fail)
    if command == "lora":
        recipes.error(max_steps=1)
    else:
        recipes.other("merge", foreign(llama, tmp_path / "a"), "--fold", "--output_dir", tmp_path / "run", status=1)
    assert f"Could not write {tmp_path / 'run'}" in recipes.messages
    assert "No space left" in recipes.messages
