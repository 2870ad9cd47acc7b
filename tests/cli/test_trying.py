"""`emonavi eval`, `generate` and `chat`."""

import io
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaForCausalLM

from hf_emonavi.runs.evaluation import Evaluation
from hf_emonavi.tasks.classification import macro_f1
from hf_emonavi.training import judges
from hf_emonavi.training.scores import Ratio
from tests.support import stock, tiny


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_eval_finds_the_runs_own_before_and_after(recipes, llama, rows, tmp_path, recipe):
    base = shutil.copytree(llama, tmp_path / "base")
    run = recipes(recipe, model_name_or_path=base, eval_file=rows, max_steps=5, **tiny.BOLD)
    results, flags = tiny.read_json(run / "all_results.json"), ("--eval_file", rows, "--eval_answers", 2)
    printed = json.loads(recipes.other("eval", run, *flags, "--json"))
    assert printed["base"]["loss"] == pytest.approx(stock.held_out_loss(llama, rows), abs=1e-5)
    for side, prefix in (("base", "base"), ("result", "eval")):
        assert printed[side]["loss_interval"] == pytest.approx(results[f"{prefix}_loss_interval"], abs=1e-4)
    assert "The result is better" in recipes.other("eval", run, *flags)
    assert "cannot tell them apart" in recipes.other("eval", llama, *flags, "--base", base)
    if recipe == "full":
        shutil.rmtree(base)
        assert json.loads(recipes.other("eval", run, *flags, "--json"))["base"] is None
        assert "name it with --base" in recipes.messages


def test_the_interval_covers_the_true_loss_95_times_in_100_with_16_rows():
    draw, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        counts = draw.integers(5, 30, 16)
        sums = counts * draw.normal(2, 0.5, 16)
        covered += abs(sums.sum() / counts.sum() - 2) <= Ratio(sums.tolist(), counts.tolist()).margin
    assert 0.93 < covered / 2000 < 0.96
    assert Ratio([1, 2, 3, 4], [1] * 4).margin == pytest.approx(3.182 * np.std([1, 2, 3, 4], ddof=1) / 2, rel=0.01)
    assert Evaluation(1.0, 2.0, 4).numbers()["loss_interval"] == [0, 3]  # No loss is negative.


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=20))
def test_macro_f1_is_the_mean_over_the_classes_that_occur(rows):
    scores = [
        2 * rows.count((label, label)) / sum((wanted == label) + (given == label) for wanted, given in rows)
        for label in {label for row in rows for label in row}
    ]
    found = macro_f1(*map(Counter, zip(*rows, strict=True)), Counter(one for one, other in rows if one == other))
    assert found.scores["macro_f1"] == pytest.approx(np.mean(scores))


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": {"name": "x"}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ('Sure. {"arguments":{"b":{"name":"x"},"a":1},"name":"f"}', True),
        (json.dumps({"name": "f", "arguments": '{"a": 1, "b": {"name": "x"}}'}), True),
        (CALL.replace("1", "2"), False),
        (CALL + CALL, False),
        (CALL[:-15], False),
    ],
)
def test_tool_calls_are_compared_by_value(answer, right):
    assert judges.same_calls(answer, CALL) is right


def test_a_run_reports_its_share_of_right_tool_calls(recipes, tmp_path):
    rows = [{"prompt": f"say {word}", "response": '{"name":"f","arguments":{}}'} for word in tiny.WORDS]
    run = recipes(
        "full", train_file=tiny.write_rows(tmp_path / "a.jsonl", rows), max_steps=60, eval_answers=4, **tiny.BOLD
    )
    results = tiny.read_json(run / "all_results.json")
    assert (results["base_right_tool_calls"], results["eval_right_tool_calls"]) == (0, 1)


def test_a_classifier_shows_its_classes_confusions_and_confidence(recipes, tmp_path):
    rows = tiny.labelled(30)
    run = recipes("full", train_file=tiny.write_rows(tmp_path / "a.jsonl", rows), max_steps=20, **tiny.BOLD)
    swapped = tiny.write_rows(tmp_path / "b.jsonl", [*rows[:6], rows[0] | {"label": "NA"}])
    printed = json.loads(recipes.other("eval", run, "--eval_file", swapped, "--json"))["result"]
    assert printed["confusions"] == [{"label": "NA", "taken_for": "colour", "rows": 1}]
    assert (printed["accuracy"], printed["macro_f1"]) == pytest.approx((6 / 7, 2.6 / 3))
    assert "taken for" in recipes.other("eval", run, "--eval_file", swapped)
    answer = json.loads(recipes.other("generate", run, "--prompts_file", swapped).splitlines()[0])
    assert recipes.other("generate", run, "--prompt", rows[0]["text"]) == f"{answer['label']}\n" == "colour\n"
    percent = float(recipes.messages.removeprefix("Confidence: ").removesuffix("%\n"))
    assert percent == pytest.approx(100 * answer["confidence"], abs=0.055)  # Each is rounded.
    recipes.other("eval", run, "--eval_file", recipes.data, status=1)
    assert "is for text classification" in recipes.messages


def test_a_batch_of_prompts_gets_the_answers_that_each_gets_alone(recipes, llama, tmp_path):
    prompts = ["red", "one two six sun moon tree", "cat dog owl"]
    (tmp_path / "a.txt").write_text("\ufeff" + "\r\n\r\n".join(prompts), encoding="utf-8")
    printed = recipes.other("generate", llama, "--prompts_file", tmp_path / "a.txt", "--max_new_tokens", 6)
    for prompt, row in zip(prompts, map(json.loads, printed.rstrip("\n").split("\n")), strict=True):
        alone = recipes.other("generate", llama, "--prompt", prompt, "--max_new_tokens", 6)
        assert row == {"prompt": prompt, "response": alone[:-1]}


def test_chat_streams_and_remembers_until_it_is_reset(recipes, tmp_path, monkeypatch):
    model, prompts = tiny.save_model(tmp_path / "model", chat_template=tiny.CHAT_TEMPLATE), []
    tokenizer = tiny.make_tokenizer()
    reply = torch.tensor(tokenizer("one two<eos>")["input_ids"])

    def generate(self, input_ids, streamer, **_):
        prompts.append(tokenizer.decode(input_ids[0], skip_special_tokens=True).split())
        for tokens in (input_ids, *reply.split(1)):
            streamer.put(tokens)
        streamer.end()
        return torch.cat([input_ids, reply[None]], 1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"red\ncat\n{'owl ' * 200}\n/reset\nsun\n/exit\nmoon\n"))
    assert recipes.other("chat", model, "--system", "tree") == "one two\n" * 3
    assert "this model takes 1 to 127" in recipes.messages
    assert list(map(" ".join, prompts)) == [
        "system tree user red assistant",
        "system tree user red assistant one two user cat assistant",
        "system tree user sun assistant",
    ]
    recipes.other("chat", recipes.model, status=1)
    assert "not a chat model" in recipes.messages


@pytest.mark.parametrize(("recipe", "end"), [("lora", "<end><eos>"), ("full", "<end>")])
def test_data_shows_the_tokens_that_a_recipe_trains_on_a_base_with_another_eos(recipes, rows, tmp_path, recipe, end):
    model = tiny.save_model(tmp_path / "model", chat_template=tiny.CHAT_TEMPLATE)
    shown = recipes.other("data", rows, "--model_name_or_path", model, "--method", recipe).splitlines()
    assert {json.loads(line)["pieces"][-1]["text"].partition("<")[2] for line in shown} == {end[1:]}
    tokens = re.search(r"([\d,]+) tokens, of which", recipes.messages)[1]
    recipes(recipe, model_name_or_path=model, eval_file=rows, max_steps=1)
    assert f"50 examples with {tokens} tokens" in recipes.messages


def test_a_models_own_code_runs_only_if_it_is_trusted(recipes, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = tiny.save_model(tmp_path / "model")
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (model / "config.json").write_text(json.dumps(tiny.read_json(model / "config.json") | own))
    assert "add --trust_remote_code" in recipes.error(model_name_or_path=model)
    recipes.other("data", recipes.data, "--model_name_or_path", model, status=1)
    recipes.other("data", recipes.data, "--model_name_or_path", model, "--trust_remote_code")
    run = recipes(model_name_or_path=model, max_steps=1, trust_remote_code=True)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole", status=1)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole", "--trust_remote_code")
    assert (tmp_path / "whole/own.py").is_file()
