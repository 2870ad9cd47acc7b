import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, BertConfig

from hf_emonavi import cli
from hf_emonavi.training import arguments
from hf_emonavi.training.options import parse, split
from tests.support import tiny

REQUIRED = ["--model_name_or_path", "m", "--train_file", "f"]


def test_flags_win_over_the_file_and_values_keep_their_meaning(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text(
        "\ufefflearning_rate: 1e-3\nlora_r: 4\nsave_strategy: no\nprompt_column: 007\nbf16: false\nrun_name:\n"
        "lora_target_modules: [q_proj, v_proj]\nlr_scheduler_kwargs: {min_lr: 0.5}\nmax_steps: 5\n",
        encoding="utf-8",
    )
    options, given = split(
        "lora", parse("lora", ["--lora_r", "2", "--config", str(config), "--num_train_epochs", "1", *REQUIRED])
    )
    assert (options.lora_r, options.prompt_column) == (2, "007")
    assert options.lora_target_modules == ["q_proj", "v_proj"]
    assert given == {
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "bf16": False,
        "lr_scheduler_kwargs": '{"min_lr": 0.5}',
        "num_train_epochs": 1,
    }


def test_help_says_what_the_rate_means(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["lora", "--help"])
    assert "it is a real rate, not a multiplier" in " ".join(capsys.readouterr().out.split())


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"train_file": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"eval_file": "absent.csv"}, "absent.csv: no such file"),
        ({"train_file": None}, "--train_file or --dataset_name"),
        ({"train_file": None, "dataset_name": "nobody/nothing"}, "Cannot load the dataset 'nobody/nothing'"),
        ({"model_name_or_path": None}, "--model_name_or_path"),
        ({"model_name_or_path": "/no/such/model"}, "Cannot load the model '/no/such/model'"),
        ({"prompt_column": "q"}, "no column 'q' (--prompt_column). Its columns are 'prompt', 'response'"),
        ({"max_length": 2}, "nothing to train on"),
        ({"max_length": 129}, "the model's limit of 128"),
        ({"lora_rr": 2}, "Did you mean --lora_r?"),
        ({"lora_rank": 2}, "Did you mean --lora_r?"),
        ({"lora_r": 0}, "--lora_r must be at least 1"),
        ({"shard": "3/2"}, "--shard must be I/N"),
        ({"blocks": "top 3"}, "whose blocks are 0-1"),
        ({"adapter": "absent"}, "absent is not the folder of an adapter"),
        ({"max_steps": 0}, "--max_steps must be above 0"),
        ({"max_steps": "many"}, "invalid int value: 'many'"),
        ({"optim_args": "alpah=2"}, "alpha"),
        ({"save_only_model": True}, "cannot be continued"),
        ({"config": "absent.yaml"}, "Cannot read --config absent.yaml"),
    ],
)
def test_bad_input_gets_one_message_before_any_weights_or_output(recipes, no_weights, flags, cause):
    assert cause in recipes.error(**flags)
    assert not (recipes.root / "run").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("lerning_rate: 1", "unknown key 'lerning_rate'. Did you mean learning_rate?"),
        ("lora_r: 1.5", "key 'lora_r'"),
        ("- lora_r", "key: value"),
        ("lora_r: [", "Cannot read --config"),
    ],
)
def test_a_bad_config_is_refused(recipes, no_weights, tmp_path, content, cause):
    (tmp_path / "a.yaml").write_text(content)
    assert cause in recipes.error(config=tmp_path / "a.yaml")


def test_an_encoder_is_refused(recipes, no_weights, tmp_path):
    BertConfig().save_pretrained(tmp_path / "bert")
    tiny.make_tokenizer().save_pretrained(tmp_path / "bert")
    assert "causal language models only" in recipes.error(model_name_or_path=tmp_path / "bert")


@pytest.mark.parametrize(
    ("native", "values", "launcher", "expected"),
    [
        (True, {}, "no", True),
        (False, {}, "no", False),
        (True, {"bf16": False}, "no", False),
        (True, {"fp16": True}, "no", False),
        (True, {}, "fp16", False),
        (True, {"use_cpu": True}, "no", False),
    ],
)
def test_bf16_is_chosen_where_it_is_native_and_nothing_else_was(monkeypatch, native, values, launcher, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    monkeypatch.setattr(arguments, "TrainingArguments", lambda **settings: sys.exit(settings.get("bf16", False)))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with pytest.raises(SystemExit, match=str(expected)):
        arguments.build_arguments("lora", values)


def test_another_tools_config_gets_one_message_with_all_its_unknown_keys(recipes, no_weights, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "base_model: a\nlora_r: 8\nsequence_len: 9\ndatasets:\n  - path: b\nlora_rank: 8\n"
    )
    message = recipes.error(config=tmp_path / "a.yaml")
    assert all(word in message for word in ("base_model", "sequence_len", "datasets", "lora_rank", "switching.md"))
