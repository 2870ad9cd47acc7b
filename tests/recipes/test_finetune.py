"""`finetune()`, what a run shows, and its time limit."""

import functools
import itertools
import re

import pandas
import pytest
from datasets import Dataset
from huggingface_hub import ModelCard

import hf_emonavi
from hf_emonavi import console
from hf_emonavi.cli import train
from hf_emonavi.training import options, progress, signals
from tests.support import tiny
from tests.support.runs import run_the_cards_example

FLAGS = {"max_steps": 2, "use_cpu": True, "eval_answers": 0, "lora_target_modules": ("q_proj", "v_proj")}


def test_any_form_of_the_data_gives_the_weights_of_the_command(recipes, llama, rows, tmp_path):
    expected = tiny.outcome(recipes(**FLAGS | {"lora_target_modules": ["q_proj", "v_proj"]}))
    listed = tiny.counting(50)
    for number, data in enumerate([rows, listed, Dataset.from_list(listed), pandas.DataFrame(listed)]):
        run = hf_emonavi.finetune(llama, data, output_dir=tmp_path / str(number), **FLAGS)
        assert tiny.outcome(run.path) == expected
        assert run.metrics == tiny.read_json(tmp_path / str(number) / "all_results.json")


def test_stages_may_be_given_in_memory(recipes, llama, tmp_path):
    stages = [{"name": "a"}, {"name": "b", "train_file": tiny.noise(10), "method": "continue"}]
    run = hf_emonavi.finetune(llama, tiny.counting(10), "layered", stages=stages, output_dir=tmp_path, **FLAGS)
    assert (run.path, list(run.metrics["earlier_stages"])) == (tmp_path / "b", ["a"])


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        ([], {}, "has no rows"),
        ({"prompt": ["a"]}, {}, "got dict"),
        ([{"prompt": object()}], {}, "Row 1 of the data"),
        ("a.jsonl", {"lora_rr": 2}, "Did you mean lora_r"),
        ("a.jsonl", {"lora_r": 1.5}, "invalid int value"),
        ("a.jsonl", {"method": "qlora"}, "method must be one of"),
        ("a.jsonl", {"time_limit": 30}, "needs a unit"),
        ("a.jsonl", {"num_processes": 2}, "starts no processes"),
    ],
)
def test_errors_are_exceptions(recipes, llama, tmp_path, data, flags, cause):
    with pytest.raises(hf_emonavi.UserError, match=cause):
        hf_emonavi.finetune(llama, data, output_dir=tmp_path / "run", **flags)


@pytest.mark.processes
def test_it_works_twice_in_a_notebooks_kernel(llama, tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import run_kernel

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    cell = f"""
import hf_emonavi
for name in ("lora", "full"):
    run = hf_emonavi.finetune({str(llama)!r}, {tiny.counting(10)}, name, output_dir=name, max_steps=3, use_cpu=True)
    print(run.metrics["steps"])
"""
    shown = {"stdout": "", "stderr": ""}

    def keep(message):
        if message["msg_type"] == "stream":
            shown[message["content"]["name"]] += message["content"]["text"]

    with run_kernel(cwd=str(tmp_path), startup_timeout=120) as client:
        reply = client.execute_interactive(cell, timeout=600, output_hook=keep)["content"]
    assert reply["status"] == "ok", reply
    assert shown["stdout"] == "3\n3\n"
    assert shown["stderr"].count("Saved step 3") == 2
    assert "| step 3/3" in shown["stderr"]


def test_a_time_limit_leaves_the_best_so_far_and_the_same_command_ends_as_without_one(recipes, monkeypatch):
    flags = {"max_steps": 12, "eval_steps": 3, "load_best_model_at_end": True, **tiny.BOLD}
    with monkeypatch.context() as patch:
        readings = itertools.chain([0] * 7, itertools.repeat(1e12))
        patch.setattr(signals.StopRequest, "_now", staticmethod(lambda: next(readings)))
        results = tiny.read_json(recipes(time_limit="1h", **flags) / "all_results.json")
    assert (results["steps"], results["result_step"]) == (7, 7)
    assert "the time limit" in recipes.messages
    assert "same command" not in (recipes.root / "run/README.md").read_text()
    run = recipes(time_limit="1h", **flags)
    assert tiny.outcome(run) == tiny.outcome(recipes(out="straight", **flags))
    assert tiny.read_json(run / "all_results.json")["base_loss"] == results["base_loss"]


def test_piped_output_is_plain_lines_with_a_plan_and_the_next_command(recipes):
    run = recipes(max_steps=4, eval_steps=2, logging_steps=1)
    assert not re.search(r"[{\r\x1b]", recipes.printed + recipes.messages)
    for line in (
        "Data +40 examples",
        r"Step 2/4: epoch 0.4, loss [\d.]+, held-out [\d.]+",
        r"loss +[\d.]+ ± [\d.]+ +[\d.]+ ±",
    ):
        assert re.search(f"^{line}", recipes.messages, re.MULTILINE)
    assert f"emonavi chat {run}" in recipes.messages


def test_a_terminal_gets_one_bar(recipes, monkeypatch):
    monkeypatch.setattr(console, "is_watched", lambda: True)
    # As on a machine so fast that the run is over before the bar is due to be drawn again.
    monkeypatch.setattr(progress, "tqdm", functools.partial(progress.tqdm, mininterval=1e9))
    recipes(out="quick", max_steps=4, learning_rate=0.01)
    assert "| step 4/4" in recipes.messages
    recipes(max_steps=4, eval_steps=2, logging_steps=1)
    assert re.search(r"\| step 4/4, epoch 0.8, loss [\d.]+, held-out [\d.]+, [\d:]+ gone", recipes.messages)
    assert "Step 2/4" not in recipes.messages


@pytest.mark.parametrize("recipe", options.RECIPES)
def test_the_help_fits_a_screen_and_names_real_flags(recipe):
    text = train.short_help(recipe)
    assert len(text.splitlines()) <= 30
    assert set(re.findall(r"--\w+", text)) - {"--help"} <= options._parser(recipe)._option_string_actions.keys()


def test_the_card_has_a_title_the_licence_before_and_after_and_no_row(recipes, tmp_path):
    base = tiny.save_model(tmp_path / "small", chat_template=tiny.CHAT_TEMPLATE)
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    rows = [{"prompt": f"<b>say {word}", "response": "red cat"} for word in tiny.WORDS]
    run = recipes(
        "full",
        model_name_or_path=base,
        train_file=tiny.write_rows(tmp_path / "cats.jsonl", rows),
        max_steps=30,
        eval_answers=4,
        **tiny.BOLD,
    )
    recipes.other("merge", run, "--output_dir", tmp_path / "copy")
    for folder in (run, tmp_path / "copy"):
        card = ModelCard.load(folder / "README.md")
        assert card.data.license == "mit"
        assert "# small, tuned on cats\n" in card.text
        assert "| exact match | 0.0% of 2 | 100.0% of 2 |" in card.text
        assert "red cat" not in card.content + (run / "all_results.json").read_text()
        assert run_the_cards_example(folder)["output"].shape[1] < 64
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;say" in page
    assert "<td>red cat</tr>" in page
