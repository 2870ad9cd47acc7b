import itertools
import runpy
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from hf_emonavi import cli
from tests.support import stock, tiny
from tests.support.runs import ROOT, history


@pytest.mark.parametrize(("recipe", "kind"), list(itertools.product(["lora", "full"], ["llama", "gpt2"])))
def test_a_run_learns_and_stock_libraries_find_the_loss_it_reported(recipes, request, tmp_path, recipe, kind):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", tiny.counting(11, seed=1))
    model = request.getfixturevalue(kind)
    run = recipes(recipe, model_name_or_path=model, eval_file=held_out, max_steps=30, eval_on_start=True)
    reported = tiny.read_json(run / "all_results.json")["eval_loss"]
    assert reported == pytest.approx(stock.held_out_loss(run, held_out), abs=1e-5)
    assert reported < 0.8 * history(run, "eval_loss")[0]
    assert len(history(run, "emo/step_size")) == 3
    assert "EmoNAVI" in (run / "README.md").read_text()


def test_lora_trains_every_linear_layer_and_full_every_tensor(recipes, llama):
    adapter = load_file(recipes("lora", "lora", max_steps=3) / "adapter_model.safetensors")
    trained = {name.split(".")[-3] for name, tensor in adapter.items() if "lora_B" in name and tensor.any()}
    assert trained == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    before, after = (
        load_file(folder / "model.safetensors") for folder in (llama, recipes("full", "full", max_steps=3))
    )
    assert [name for name in before if torch.equal(before[name], after[name])] == []


def test_the_loss_is_the_same_for_any_accumulation_even_if_the_model_ignores_the_token_count(recipes, monkeypatch):
    from transformers import LlamaForCausalLM

    monkeypatch.setattr(LlamaForCausalLM, "accepts_loss_kwargs", False, raising=False)
    runs = [
        recipes(
            "full",
            f"by-{size}",
            max_steps=4,
            logging_steps=1,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=8 // size,
        )
        for size in (8, 2)
    ]
    for key in ("loss", "emo/ema_short", "eval_loss"):
        assert history(runs[0], key) == pytest.approx(history(runs[1], key), abs=1e-5)


def test_evaluating_and_saving_do_not_change_training(recipes, gpt2):
    quiet = recipes("full", "quiet", model_name_or_path=gpt2, max_steps=7)
    busy = recipes("full", "busy", model_name_or_path=gpt2, max_steps=7, eval_steps=2, save_steps=3)
    assert len(history(busy, "eval_loss")) == 5
    assert tiny.outcome(busy) == tiny.outcome(quiet)


def test_a_rate_that_equals_trainers_default_counts_as_set(recipes):
    run = recipes(max_steps=3, logging_steps=1, learning_rate=5e-5, lr_scheduler_type="constant")
    assert history(run, "emo/base_lr") == pytest.approx([5e-5] * 3)


def test_another_optimizer_runs_the_same_recipe(recipes):
    run = recipes(optim="adamw_torch", learning_rate=0.003, logging_steps=1)
    assert history(run, "learning_rate")[0] == 0.003
    assert tiny.read_json(run / "all_results.json")["epoch"] == 3
    assert not history(run, "emo/sigma")
    card = (run / "README.md").read_text()
    assert "adamw_torch" in card
    assert "EmoNAVI" not in card


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_the_shipped_script_runs_the_shipped_yaml(recipes, monkeypatch, recipe):
    script = ROOT / "recipes" / f"{recipe}.py"
    flags = recipes.command(recipe, config=script.with_suffix(".yaml"), max_steps=2)[1:]
    monkeypatch.setattr(sys, "argv", [str(script), *flags])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(script), run_name="__main__")
    assert tiny.outcome(recipes.root / "run") == tiny.outcome(recipes(recipe, "defaults", max_steps=2))


def test_a_dataset_name_brings_its_validation_split(recipes, tmp_path):
    (tmp_path / "set").mkdir()
    tiny.write_rows(tmp_path / "set/train.jsonl", tiny.counting(20))
    tiny.write_rows(tmp_path / "set/validation.jsonl", tiny.counting(7, seed=1))
    results = tiny.read_json(recipes(train_file=None, dataset_name=tmp_path / "set", max_steps=1) / "all_results.json")
    assert (results["train_examples"], results["eval_examples"]) == (20, 7)


@pytest.mark.parametrize(
    ("template", "row", "prompt", "expected"),
    [
        (None, lambda word: {"prompt": f"say {word}", "response": "red cat"}, "say owl", "red cat"),
        (tiny.CHAT_TEMPLATE, lambda word: {"prompt": f"say {word}", "response": "red cat"}, "say owl", "red cat"),
        (tiny.CHAT_TEMPLATE, lambda word: {"text": f"{word} one two six"}, "red one", " two six"),
    ],
)
def test_generate_gives_the_learned_answer_and_stops(recipes, tmp_path, capsys, template, row, prompt, expected):
    model = tiny.save_model(tmp_path / "model", chat_template=template)
    data = tiny.write_rows(tmp_path / "a.jsonl", map(row, tiny.WORDS))
    run = recipes("full", model_name_or_path=model, train_file=data, max_steps=40, **tiny.BOLD)
    assert cli.main(["generate", str(run), "--prompt", prompt]) == 0
    assert capsys.readouterr().out == expected + "\n"


def test_generate_finds_a_local_base_from_anywhere_and_refuses_what_is_no_run(recipes, llama, monkeypatch, capsys):
    monkeypatch.chdir(llama.parent)
    run = recipes(model_name_or_path=llama.name, max_steps=1)
    monkeypatch.chdir(run)
    assert cli.main(["generate", ".", "--prompt", "say red", "--max_new_tokens", "3"]) == 0
    assert cli.main(["generate", "..", "--prompt", "say red"]) == 1
    assert "not a folder with a model or an adapter" in capsys.readouterr().err


def test_the_card_leaks_nothing_and_keeps_names_as_text(recipes, tmp_path, llama):
    name = "<img src=x> | [a](b) *c* _d_ `e` &amp;\n# f"
    data = tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.counting(20))
    run = recipes(out=name, train_file=data, max_steps=1, hub_token="hf_secret")
    card = ModelCard.load(run / "README.md")
    assert card.data.library_name == "peft"
    assert card.data.eval_results[0].metric_value == tiny.outcome(run)["eval_loss"]
    for private in (str(tmp_path), str(llama.parent), tiny.counting(20)[0]["prompt"]):
        assert private not in card.content
    assert not any(b"hf_secret" in content for content in tiny.snapshot(run).values())
    inlines = [token.children for token in MarkdownIt().enable("table").parse(card.text) if token.children]
    texts = [children[0].content for children in inlines if [child.type for child in children] == ["text"]]
    assert f"tiny-llama, tuned on {name}" in texts
    assert f"{name}.jsonl" in texts


def test_tensorboard_gets_the_held_out_scores_and_the_optimizers_curves(recipes):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = recipes(max_steps=2, logging_steps=1, report_to="tensorboard")
    logged = events.EventAccumulator(str(next(run.rglob("events.out.*")).parent)).Reload()
    assert {"train/loss", "train/emo/sigma", "eval/exact_match"} <= set(logged.Tags()["scalars"])
    assert [one.value for one in logged.Scalars("eval/loss")] == pytest.approx(history(run, "eval_loss"))
