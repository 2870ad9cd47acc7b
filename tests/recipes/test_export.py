"""`emonavi export`. What needs llama.cpp or Ollama is skipped where those are not on the PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from hf_emonavi.errors import UserError
from hf_emonavi.models import llama_cpp
from hf_emonavi.models.llama_cpp import LlamaCpp, Server
from hf_emonavi.models.modelfile import modelfile
from tests.support import tiny

SYSTEM = 'a """ {{ .b }}\nFROM\\'
TEMPLATE = "{{ bos_token }}" + tiny.CHAT_TEMPLATE.replace("\n", ":")
ASK = [{"role": "user", "content": "red"}]


@pytest.fixture
def run(recipes, tmp_path):
    """llama.cpp knows a tokenizer that falls back on bytes, and would not know the other tests' own."""
    try:
        LlamaCpp.find(None)
    except UserError:
        pytest.skip("llama.cpp is not installed")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    tokenizer.add_tokens(["<start>", "<end>"], special_tokens=True)
    tokenizer.save_pretrained(base := tmp_path / "model")
    (base / "tokenizer_config.json").write_text(
        json.dumps(tiny.read_json(base / "tokenizer_config.json") | {"add_prefix_space": False})
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    rows = [{"system": SYSTEM, "prompt": word, "response": "sun"} for word in tiny.WORDS]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return recipes(model_name_or_path=base, train_file=data, max_steps=25, optim="adamw_torch", **tiny.BOLD)


def test_without_llama_cpp_it_says_how_to_install_that_before_any_work(recipes, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    recipes.other("export", "absent", "--format", "gguf", "--output_dir", tmp_path / "out", status=1)
    assert "Cannot find convert_hf_to_gguf.py" in recipes.messages and "git clone" in recipes.messages
    assert not (tmp_path / "out").exists()


def test_a_system_prompt_stays_text_in_the_modelfile():
    tokenizer = tiny.make_tokenizer("{% raw %}" + SYSTEM + "{% endraw %}" + tiny.CHAT_TEMPLATE)
    source, template, *rest = modelfile("m.gguf", tokenizer, True, [2]).splitlines()
    assert (source, rest) == ("FROM ./m.gguf", ['PARAMETER stop "<end>"', "PARAMETER repeat_penalty 1"])
    assert template.count('"""') == 2
    assert r'{{ else }}{{ "a \x22\x22\x22 {{ .b }}\nFROM\\<start>user\n" }}{{ end }}' in template


def test_an_export_is_scored_and_replaces_nothing_unasked(recipes, tmp_path, run):
    command = ["export", run, "--output_dir", tmp_path / "out", "--quantize"]
    recipes.other(*command, "q9", status=1)
    assert "Q4_K_M" in recipes.messages
    recipes.other(*command, "q4_0")
    assert "held-out examples" in recipes.messages and "Quantizing changed the loss by" in recipes.messages
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.gguf", "Modelfile"}
    recipes.other(*command, "q8_0", status=1)
    assert "--overwrite_output_dir" in recipes.messages


def test_a_file_that_is_another_model_fails_and_is_kept(recipes, tmp_path, run, monkeypatch):
    convert = LlamaCpp.convert

    def spoiling(self, model, *args):
        spoilt = shutil.copytree(model, tmp_path / "spoilt")
        tensors = load_file(model / "model.safetensors")
        save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)}, spoilt / "model.safetensors")
        convert(self, spoilt, *args)

    monkeypatch.setattr(LlamaCpp, "convert", spoiling)
    recipes.other("export", run, "--output_dir", tmp_path / "out", status=1)
    assert "is not the model that was trained" in recipes.messages
    assert (tmp_path / "out/model.gguf").is_file()


@contextlib.contextmanager
def ollama(home):
    with socket.socket() as free:
        free.bind((llama_cpp.LOOPBACK, 0))
        server = Server(free.getsockname()[1])
    own = {"OLLAMA_HOST": f"{llama_cpp.LOOPBACK}:{server.port}", "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=os.environ | own) as process:
        try:
            while process.poll() is None and subprocess.run(["ollama", "list"], env=os.environ | own).returncode:
                time.sleep(0.2)
            yield server, os.environ | own
        finally:
            process.terminate()


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")
def test_ollama_is_prompted_as_training_was_and_stops(recipes, tmp_path, run):
    recipes.other("export", run, "--output_dir", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(run)
    later = [*ASK, {"role": "assistant", "content": "sun"}, {"role": "user", "content": "cat"}]
    with ollama(tmp_path) as (server, environment):
        subprocess.run(["ollama", "create", "mine", "--file", tmp_path / "out/Modelfile"], env=environment, check=True)
        for messages in ([{"role": "system", "content": "other"}, *ASK], later, ASK):
            chat = {"model": "mine", "messages": messages, "stream": False}
            chat["options"] = {"temperature": 0, "num_predict": 8, "num_thread": 1}
            written = server.ask("/api/chat", chat | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
            assert f"<s>{written}" == tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        answer = server.ask("/api/chat", chat)
    assert answer["prompt_eval_count"] == len(tokenizer.apply_chat_template(ASK, add_generation_prompt=True).input_ids)
    assert (answer["message"]["content"], answer["done_reason"]) == ("sun", "stop")
