"""Stock tools get from the saved files what training had, whatever the architecture and the adapter."""

import json
import shutil

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hf_emonavi.models import adapted
from tests.support import architectures, stock, tiny
from tests.support.runs import foreign, history

IDS = torch.tensor([[5, 270, 9, 2, 300, 41, 1, 280]])
FAST = {"max_steps": 3, **tiny.BOLD}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def same_logits(one, other):
    torch.testing.assert_close(logits(one), logits(other), atol=1e-4, rtol=1e-4)


def stock_loss(run, rows):
    """Of the replies and their ends of turn, with the saved template."""
    model, tokenizer, total, count = stock.load(run), AutoTokenizer.from_pretrained(run), 0, 0
    for row in map(json.loads, rows.read_text().splitlines()):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        reply = tokenizer(row["response"] + tiny.END_OF_TURN)["input_ids"]
        with torch.no_grad():
            scores = model(input_ids=torch.tensor([prompt["input_ids"] + reply])).logits[0, -len(reply) - 1 : -1]
        total += torch.nn.functional.cross_entropy(scores, torch.tensor(reply), reduction="sum").item()
        count += len(reply)
    return total / count


def reported(run):
    return pytest.approx(tiny.read_json(run / "all_results.json")["eval_loss"], abs=2e-4)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "few.jsonl", tiny.counting(4, seed=1))


@pytest.mark.parametrize("kind", architectures.SETTINGS)
def test_every_recipe_and_fold_reloads_as_it_was_trained(recipes, rows, few, tmp_path, kind):
    base = architectures.save(tmp_path / kind, kind)
    stages = [{"name": "lora"}, {"name": "stacked", "lora_r": 3}, {"name": "full", "method": "full"}]
    (tmp_path / "stages.yaml").write_text(yaml.safe_dump({"stages": stages}))
    run = recipes(
        "layered", config=tmp_path / "stages.yaml", model_name_or_path=base, eval_file=few, eval_on_start=True, **FAST
    )
    losses = [history(run / stage["name"], "eval_loss") for stage in stages]
    for stage, (before, *_, after), (*_, earlier) in zip(stages[1:], losses[1:], losses, strict=False):
        assert after != before == pytest.approx(earlier, abs=2e-4), stage
    for stage in stages:
        assert stock_loss(run / stage["name"], few) == reported(run / stage["name"]), stage

    recipes.other("merge", run / "lora", run / "lora", "--rank", 32, "--output_dir", tmp_path / "sum")
    recipes.other("merge", tmp_path / "sum", "--fold", "--output_dir", tmp_path / "whole")
    same_logits(architectures.whole_class(kind).from_pretrained(tmp_path / "whole"), stock.load(run / "lora"))
    original = load_file(base / "model.safetensors")
    for whole in (tmp_path / "whole", run / "full"):
        saved = load_file(whole / "model.safetensors")
        assert saved.keys() == original.keys()
        assert all(torch.equal(saved[name], original[name]) for name in saved if "vis" in name or "modal" in name)
        assert (whole / architectures.PROCESSOR).is_file() == architectures.sees_images(kind)
        assert 2 in GenerationConfig.from_pretrained(whole).eos_token_id


def stock_reply(run):
    """With no word on where to stop. Returns the text, and whether it ended before its limit."""
    model, tokenizer = stock.load(run), AutoTokenizer.from_pretrained(run)
    chat = [{"role": "user", "content": "say owl"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), len(new) < 20


@pytest.fixture
def one_answer(tmp_path):
    return tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": f"say {w}", "response": "red cat"} for w in tiny.WORDS])


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_stock_generate_stops_on_a_base_with_another_eos(recipes, tmp_path, one_answer, recipe):
    base = tiny.save_model(tmp_path / "base", chat_template=tiny.CHAT_TEMPLATE)
    run = recipes(recipe, model_name_or_path=base, train_file=one_answer, max_steps=50, **tiny.BOLD)
    assert stock_reply(run) == ("red cat", True)


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["tied", "untied"])
def test_an_end_of_turn_with_spare_twins_is_learned_and_survives_every_command(recipes, tmp_path, one_answer, kind):
    base = architectures.save(tmp_path / "base", kind)
    model = AutoModelForCausalLM.from_pretrained(base)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[-20:] = layer.weight.data[2]
    model.save_pretrained(base)
    (tmp_path / "stages.yaml").write_text("stages: [{name: a, max_steps: 50}, {name: b, max_steps: 1}]")
    flags = {"model_name_or_path": base, "train_file": one_answer, "eval_file": one_answer, **tiny.BOLD}
    run = recipes("layered", config=tmp_path / "stages.yaml", eval_on_start=True, **flags)
    assert "also trains the embeddings of <eos>, <end>" in recipes.messages
    ids = tiny.make_tokenizer()("<start>user\nsay owl<end>\n<start>assistant\nred cat", return_tensors="pt")[
        "input_ids"
    ]
    assert stock.load(run / "a")(input_ids=ids).logits[0, -1].softmax(0)[2] > 0.5  # Its twins would leave it 1/21.
    assert history(run / "b", "eval_loss")[0] == reported(run / "a")
    assert stock_loss(run / "b", one_answer) == reported(run / "b")
    recipes.other("merge", run / "a", run / "a", "--fold", "--output_dir", tmp_path / "whole")
    same_logits(stock.load(tmp_path / "whole"), stock.load(run / "a"))
    assert stock_reply(tmp_path / "whole") == stock_reply(run / "a") == ("red cat", True)


ADAPTERS = [
    {"target_modules": ["lm_head", "q_proj"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]},
    {"target_modules": ["q_proj"], "trainable_token_indices": [2, 5]},
    {"target_modules": ["q_proj"], "use_dora": True},
    {"target_modules": ["q_proj"], "added": 4},
    {"target_modules": ["embed_tokens", "lm_head"], "added": 4},
]


@pytest.mark.parametrize("config", ADAPTERS, ids=str)
def test_a_fold_on_tied_weights_gives_the_logits_of_base_plus_adapter(recipes, tmp_path, config):
    base, config = architectures.save(tmp_path / "base", "llama"), dict(config)
    model = AutoModelForCausalLM.from_pretrained(base)
    if added := config.pop("added", 0):
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config))
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(tmp_path / "adapter")
    recipes.other("merge", tmp_path / "adapter", "--fold", "--output_dir", tmp_path / "whole")
    same_logits(stock.load(tmp_path / "whole"), model)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "whole")) > 256
    run = recipes("full", model_name_or_path=None, adapter=tmp_path / "adapter", max_steps=1, learning_rate=1e-9)
    same_logits(stock.load(run), model)


def test_a_fold_that_changes_the_logits_is_refused_with_nothing_written(recipes, tmp_path, monkeypatch):
    adapter = foreign(architectures.save(tmp_path / "base", "llama"), tmp_path / "a", target_modules=["lm_head"])
    monkeypatch.setattr(adapted, "_untie", lambda model: None)
    recipes.other("merge", adapter, "--fold", "--output_dir", tmp_path / "whole", status=1)
    assert "changes the model's logits" in recipes.messages
    assert not tiny.snapshot(tmp_path / "whole")


@pytest.mark.parametrize("ours", [True, False])
def test_a_fold_into_another_base_is_refused_and_one_into_a_copy_is_not(recipes, llama, tmp_path, ours):
    run = recipes(max_steps=1) if ours else foreign(llama, tmp_path / "run")
    other, copy = tiny.save_model(tmp_path / "other", seed=1), shutil.copytree(llama, tmp_path / "copy")
    fold = ("merge", run, "--fold", "--output_dir", tmp_path / "whole", "--model_name_or_path")
    recipes.other(*fold, other, status=1)
    assert "is for another model" in recipes.messages
    assert "is for another model" in recipes.error(out="on", adapter=run, model_name_or_path=other)
    recipes.other(*fold, copy, "--dtype", "bfloat16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "whole/model.safetensors").values()} == {torch.bfloat16}


def test_an_adapter_made_on_a_whole_text_and_image_model_is_used(recipes, few, tmp_path):
    base, whole = architectures.save(tmp_path / "base", "qwen3_5"), architectures.whole_class("qwen3_5")
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = get_peft_model(whole.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "adapter")
    run = recipes(model_name_or_path=None, adapter=tmp_path / "adapter", eval_file=few, max_steps=1, learning_rate=1e-9)
    same_logits(PeftModel.from_pretrained(whole.from_pretrained(base), run), model)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    same_logits(whole.from_pretrained(tmp_path / "whole"), model)


def test_a_name_that_matches_nothing_is_an_error(recipes, llama, tmp_path):
    assert "q_porj matches no layer" in recipes.error(lora_target_modules=["v_proj", "q_porj"])
    assert "lm_haed matches no module" in recipes.error(modules_to_save="lm_haed")
    config = foreign(llama, tmp_path / "a", target_modules=["q_proj"]) / "adapter_config.json"
    config.write_text(json.dumps(tiny.read_json(config) | {"target_modules": ["v_proj"]}))
    assert "only one has" in recipes.error(adapter=tmp_path / "a")


@pytest.mark.parametrize("flags", [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head", "norm"]}])
def test_everyday_adapters_train_resume_and_fold(recipes, rows, tmp_path, flags):
    recipes(eval_file=rows, **flags | FAST | {"max_steps": 2})
    run = recipes(eval_file=rows, **flags | FAST)
    assert tiny.outcome(run) == tiny.outcome(recipes(out="straight", eval_file=rows, **flags | FAST))
    assert (
        flags.items()
        <= {key: value for key, value in tiny.read_json(run / "adapter_config.json").items() if value}.items()
    )
    assert f"--{next(iter(flags))} was" in recipes.error(eval_file=rows, **FAST)
    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    same_logits(stock.load(tmp_path / "whole"), AutoPeftModelForCausalLM.from_pretrained(run))
    assert stock.held_out_loss(tmp_path / "whole", rows) == reported(run)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ("[{name: a}, {name: b, use_dora: true}]", "use_dora=True"),
        ("[{name: a, use_dora: true}, {name: b}]", "use_dora=True"),
        ("[{name: a, lora_target_modules: [embed_tokens]}, {name: b}]", "adapts the embedding"),
        ("[{name: a}, {name: b, modules_to_save: [up_proj]}]", "cannot lie over"),
        ("[{name: a}, {name: b, lora_target_modules: [q_proj, nothing]}]", "nothing matches no layer"),
    ],
)
def test_a_stage_that_cannot_be_added_is_refused_before_the_first_one_trains(recipes, tmp_path, stages, cause):
    (tmp_path / "stages.yaml").write_text(f"stages: {stages}")
    assert cause in recipes.error("layered", config=tmp_path / "stages.yaml", max_steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_sampling_settings_with_no_sampling_do_not_stop_the_save(recipes, tmp_path, recipe):
    base = tiny.save_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9, "eos_token_id": 0}))
    run = recipes(recipe, model_name_or_path=base, max_steps=1)
    assert not GenerationConfig.from_pretrained(run).do_sample


def test_a_token_with_no_embedding_is_refused_before_the_first_step(recipes, tmp_path):
    base, tokenizer = tiny.save_model(tmp_path / "base"), tiny.make_tokenizer()
    tokenizer.add_tokens(["red green"])
    tokenizer.save_pretrained(base)
    assert "'red green', for which" in recipes.error(model_name_or_path=base)


def test_generate_uses_the_system_prompt_of_the_rows_unless_it_is_given_another(recipes, tmp_path, monkeypatch):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [row | {"system": "sun moon"} for row in tiny.counting(10)])
    run = recipes(train_file=rows, max_steps=1)
    prompts, model = [], type(AutoModelForCausalLM.from_pretrained(recipes.model))
    monkeypatch.setattr(model, "generate", lambda self, input_ids, **_: prompts.append(input_ids[0]) or input_ids)
    for flags in ([], ["--system", "tree"], ["--system", ""]):
        recipes.other("generate", run, "--prompt", "say red", *flags)
    assert tiny.make_tokenizer().batch_decode(prompts) == ["sun moon\nsay red\n", "tree\nsay red\n", "say red\n"]
