"""Each task learns, continues exactly, trains under DDP, and reports what stock libraries find in its files."""

import json
import math
import signal

import pytest
import torch
from datasets import Dataset

from hf_emonavi.tasks.registry import TASKS
from tests import launch
from tests.support import forks, stock, tiny
from tests.support.forks import signal_during
from tests.support.runs import history, run_the_cards_example
from tests.support.tasks import CASES, files, preferences, without_dropout

SGD = {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.1}


@pytest.mark.parametrize("task", CASES)
def test_a_task_learns_resumes_and_reloads(recipes, tmp_path, task):
    flags, (_, rows, loss_of, score) = files(tmp_path, task) | tiny.BOLD | {"eval_answers": 2}, CASES[task]
    recipes(max_steps=10, **flags)
    run = recipes(max_steps=30, **flags)
    assert tiny.outcome(run) == tiny.outcome(recipes(out="straight", max_steps=30, **flags))
    results = tiny.read_json(run / "all_results.json")
    assert tiny.read_json(run / "emonavi_run.json")["run"]["task"] == task
    assert results["eval_loss"] < 0.8 * results["base_loss"]
    assert results[f"eval_{score}"] > 0.7
    assert task != "preference" or results["base_loss"] == pytest.approx(math.log(2), abs=1e-5)

    names = run_the_cards_example(run)
    with torch.no_grad():
        sums, counts = zip(*(loss_of(names["model"], names["tokenizer"], row) for row in rows(7, seed=1)), strict=True)
    assert results["eval_loss"] == pytest.approx(sum(sums).item() / sum(counts), abs=1e-4)

    recipes.other("merge", run, "--fold", "--output_dir", tmp_path / "whole")
    printed = json.loads(recipes.other("eval", tmp_path / "whole", "--eval_file", flags["eval_file"], "--json"))
    assert [printed["result"][key] for key in ("loss", score)] == pytest.approx(
        [results["eval_loss"], results[f"eval_{score}"]], abs=1e-4
    )
    assert (
        len(recipes.other("generate", run, "--prompts_file", flags["eval_file"], "--max_new_tokens", 3).splitlines())
        == 7
    )
    shown = recipes.other("data", flags["eval_file"], "--model_name_or_path", flags["model_name_or_path"])
    assert len(shown.splitlines()) == (14 if task == "preference" else 7)


@pytest.mark.parametrize("task", ["preference", "seq2seq"])
def test_a_batch_that_does_not_fit_is_split_and_takes_the_same_steps(recipes, tmp_path, monkeypatch, task):
    flags = without_dropout(files(tmp_path, task)) | SGD
    whole, score = recipes("full", "whole", **flags), TASKS[task].score

    def tight(self, forward, examples):
        if torch.is_grad_enabled() and len(examples) > 2:
            raise torch.OutOfMemoryError
        return score(self, forward, examples)

    monkeypatch.setattr(TASKS[task], "score", tight)
    split = recipes("full", "split", **flags)
    assert "Out of memory. Going on" in recipes.messages
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(split, key) == pytest.approx(history(whole, key), rel=1e-4)


def test_preferences_take_the_steps_of_trls_dpo_trainer(recipes, tmp_path):
    trl = pytest.importorskip("trl")
    model, rows = tiny.save_model(tmp_path / "model"), preferences(8)
    flags = SGD | {"max_steps": 4, "use_cpu": True}
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run = recipes("full", model_name_or_path=model, train_file=data, eval_file=data, dpo_beta=0.3, **flags)
    plain = {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    args = trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, **plain, **flags)
    rows = Dataset.from_list([row | {"prompt": row["prompt"] + "\n"} for row in rows])  # Our plain template.
    trainer = trl.DPOTrainer(stock.load(model), None, args, train_dataset=rows, processing_class=tiny.make_tokenizer())
    trainer.train()
    for key in ("loss", "grad_norm"):
        theirs = [entry[key] for entry in trainer.state.log_history if key in entry]
        assert history(run, key) == pytest.approx(theirs, rel=1e-4)
        assert theirs[-1] < 0.8 * theirs[0]
    torch.testing.assert_close(stock.load(run).state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("task", CASES)
def test_with_nothing_set_a_task_finds_its_rate_stops_and_resumes_exactly(recipes, tmp_path, monkeypatch, task):
    """The held-out rows have wrong answers, so that learning soon stops helping them."""
    flags, rows = files(tmp_path, task), CASES[task][1](16, seed=1)
    key = [*rows[0]][-1]
    wrong = [row | {key: other[key]} for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)]
    if task == "token_classification":
        wrong = [row | {key: row[key][::-1]} for row in rows]
    if task == "preference":
        wrong[::2] = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[::2]]
    tiny.write_rows(flags["eval_file"], tiny.noise(16) if task == "seq2seq" else wrong)
    straight = tiny.outcome(recipes("full", "straight", **flags))
    assert straight["stop_reason"].startswith("Stopped automatically")
    assert "Rate: automatic" in (tmp_path / "straight/README.md").read_text()
    with monkeypatch.context() as patch:
        signal_during(straight["steps"] - 3, signal.SIGTERM, patch.setattr)
        assert recipes.status("full", **flags) == 143
    assert tiny.outcome(recipes("full", **flags)) == straight


def on_each_rank(commands):
    return [forks.command(argv) for argv in commands]


@pytest.mark.processes
@pytest.mark.parametrize("engine", [*launch.ENGINES[:2], launch.ENGINES[-1]])
def test_two_processes_take_the_steps_of_one(recipes, tmp_path, engine):
    settings = {"max_steps": 3, "logging_steps": 1, "tokens_per_pass": 32, "bf16": False} | tiny.BOLD
    cases = {task: without_dropout(files(tmp_path / task, task)) | settings for task in CASES}
    commands = [recipes.command("full", f"two-{task}", use_cpu=None, **flags) for task, flags in cases.items()]
    assert launch.launch(engine, on_each_rank, commands) == [[0] * len(CASES)] * launch.WORLD
    for task, flags in cases.items():
        one = recipes("full", f"one-{task}", **flags)
        for key in ("loss", "eval_loss"):
            assert history(tmp_path / f"two-{task}", key) == pytest.approx(history(one, key), rel=1e-3), task


def test_preferences_go_on_from_an_adapter_which_is_their_reference_and_stop_by_themselves(recipes, tmp_path):
    first = recipes(out="first", max_steps=5, **tiny.BOLD)
    rows = tiny.write_rows(tmp_path / "a.jsonl", preferences(10))
    run = recipes(adapter=first, train_file=rows)
    results = tiny.read_json(run / "all_results.json")
    assert results["eval_loss"] < results["base_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert history(run, "eval_loss")[0] == pytest.approx(results["base_loss"])
    assert stock.load(run).peft_config["default"].r == 16


ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("assistant", "c"))
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "a", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    ],
)
def test_the_layouts_of_preferences(recipes, tmp_path, row):
    printed = recipes.other("data", tiny.write_rows(tmp_path / "a.jsonl", [row]))
    assert json.loads(printed) == {"messages": [ASKED, GOOD], "rejected": [ASKED, BAD]}


def test_lists_of_labels_in_a_table(recipes, tmp_path):
    (tmp_path / "a.csv").write_text('text,labels\na,"[""x"", ""y""]"\nb,"[\'x\', \'y\']"\nc,[]\n')
    rows = map(json.loads, recipes.other("data", tmp_path / "a.csv").splitlines())
    assert [row.get("labels") for row in rows] == [["x", "y"], ["x", "y"], None]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "z"}, BAD]}], {}, "must answer the same prompt"),
        ([{"chosen": "a b", "rejected": "a c"}], {}, "needs a 'prompt'"),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], {}, "both replies are the same"),
        ([{"text": "a", "label": "high"}], {"regression": True}, "line 1: the label 'high' is not a number"),
        ([{"prompt": "a", "response": "b"}], {"dpo_beta": 0.3}, "--dpo_beta does not apply"),
        (preferences(8), {"label_smoothing_factor": 0.1}, "--label_smoothing_factor does not apply"),
        ([{"text": "a", "labels": ["x"]}, {"text": "b", "labels": "x"}], {}, "Train on one"),
    ],
)
def test_rows_that_fit_no_task_are_refused(recipes, tmp_path, rows, flags, cause):
    assert cause in recipes.error(train_file=tiny.write_rows(tmp_path / "a.jsonl", rows), **flags)
