"""The recipes choose their processes and engine, and say beforehand what will not fit."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from packaging.version import Version
from torch.utils.data import BatchSampler
from transformers import AutoConfig, AutoModelForCausalLM

from hf_emonavi.data.batches import EvenBatches
from hf_emonavi.engines import fit, launch
from hf_emonavi.errors import UserError
from hf_emonavi.models.base import BaseModel
from hf_emonavi.training.job import Stage, prepare
from tests.support import tiny
from tests.support.forks import on_engine
from tests.support.runs import history, same_weights


@pytest.fixture
def llama_8b(tmp_path):
    folder = tiny.save_model(tmp_path / "8b")
    AutoConfig.for_model("llama", intermediate_size=14336, num_key_value_heads=8, vocab_size=128256).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize(
    ("recipe", "gigabytes", "flags", "expected"),
    [
        ("lora", 24, {}, "ddp.yaml --num_processes 4"),
        ("lora", 16, {}, "fsdp2.yaml --num_processes 4"),
        ("lora", 16, {"load_in_4bit": True, "num_processes": 2}, "ddp.yaml --num_processes 2"),
        ("lora", 6, {"load_in_4bit": True}, "fsdp2.yaml --num_processes 4"),
        ("full", 80, {}, "--fsdp_cpu_ram_efficient_loading true"),
        ("full", 80, {"engine": "fsdp2", "num_processes": 1}, "fsdp2.yaml --num_processes 1"),
        ("lora", 24, {"num_processes": 1}, None),
        ("lora", 24, {"use_cpu": True}, None),
    ],
)
def test_every_gpu_is_used_and_the_model_sharded_only_if_it_must_be(
    llama_8b, monkeypatch, recipe, gigabytes, flags, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 1e9))
    chosen = launch.launcher_flags(recipe, {"model_name_or_path": str(llama_8b), "train_file": ["a.csv"], **flags})
    assert chosen is None if expected is None else expected in " ".join(chosen)


def test_an_engine_that_cannot_run_is_refused(monkeypatch):
    values = {"model_name_or_path": "m", "train_file": ["a.csv"], "use_cpu": True, "engine": "fsdp2"}
    with pytest.raises(UserError, match="needs GPUs"):
        launch.launch("lora", [], values)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="Under a launcher"):
        launch.launch("lora", [], values)


def test_lora_under_fsdp_is_refused_on_an_older_torch(recipes, monkeypatch):
    monkeypatch.setattr("accelerate.utils.versions.torch_version", Version("2.7.1"))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "needs torch 2.8 or newer" in recipes.error()


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(recipes, llama_8b, monkeypatch):
    monkeypatch.setattr(fit, "capacity", lambda device: 12e9)
    monkeypatch.setattr(BaseModel, "load", None)
    message = recipes.error("full", model_name_or_path=llama_8b, bf16=True)
    assert "needs 128.5 GB" in message  # 16 bytes a weight
    assert "What would fit: `emonavi lora --load_in_4bit` (about" in message
    assert "--engine fsdp2 on 14 or more GPUs" in message


def test_chats_are_kept_whole_unless_the_run_began_with_another_limit(recipes, tmp_path, llama_8b):
    values = {"model_name_or_path": str(llama_8b), "train_file": [str(recipes.data)], "use_cpu": True}
    assert prepare("lora", values | {"output_dir": str(tmp_path / "new")}, Stage()).encoder.max_length == 2048
    begun = recipes(max_steps=1, max_length=64)
    assert prepare("lora", values | {"output_dir": str(begun)}, Stage()).encoder.max_length == 64


def test_processes_get_like_work_from_the_same_rows():
    lengths = np.random.RandomState(0).randint(10, 1000, 203)
    plain = BatchSampler(range(203), 8, drop_last=False)
    before, after = (
        [list(batches)[at : at + 4] for at in range(0, 26, 4)] for batches in (plain, EvenBatches(plain, lengths, 4))
    )
    for step, dealt in zip(before, after, strict=True):
        assert sorted(itertools.chain(*dealt)) == list(itertools.chain(*step))
        assert list(map(len, dealt)) == list(map(len, step))
    for dealt in after[:-1]:
        work = [lengths[rows].sum() for rows in dealt]
        assert max(work) < 1.05 * np.mean(work)


@pytest.fixture
def flags(tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.counting(24))
    return {"train_file": data, "eval_file": data, "max_steps": 4, "logging_steps": 1, "bf16": False}


@pytest.mark.processes
def test_num_processes_trains_as_one_process_does_on_the_same_rows(recipes, flags):
    argv = recipes.command(num_processes=2, per_device_train_batch_size=4, tokens_per_pass=25, **flags)
    done = subprocess.run([sys.executable, "-m", "hf_emonavi", *argv], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Training on 2 CPU processes with ddp." in done.stderr
    same_weights(recipes.root / "run", recipes("lora", "alone", **flags))


@pytest.mark.processes
def test_replicas_agree_under_a_static_graph_with_a_chunked_loss(recipes, flags):
    run = on_engine(recipes, "ddp", "full", "run", ddp_static_graph=True, tokens_per_pass=50, **flags)
    same_weights(run, recipes("full", "alone", **flags))


@pytest.mark.processes
def test_an_fsdp_run_loaded_once_continues_on_another_number_of_processes(recipes, flags, monkeypatch):
    model = tiny.save_model(recipes.root / "tied")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, tie_word_embeddings=True)).save_pretrained(model)
    flags |= {"model_name_or_path": model, "per_device_train_batch_size": 3, "tokens_per_pass": 50}
    once = ("--fsdp_cpu_ram_efficient_loading", "true")
    on_engine(recipes, "fsdp2", "full", "run", signal_at=2, launcher=once, **flags)
    monkeypatch.setattr("tests.launch.WORLD", 3)
    run = on_engine(recipes, "fsdp2", "full", "run", **flags)
    alone = recipes("full", "alone", **flags | {"per_device_train_batch_size": 6})
    assert history(run, "loss") == pytest.approx(history(alone, "loss"), abs=1e-4)
    same_weights(run, alone)
