"""The examples in the README and the docs run as written, their links lead somewhere, and no flag is left out.

Blocks marked `bash` hold `emonavi` commands, and are run. Those marked `sh` need another program or a GPU.
"""

import csv
import dataclasses
import importlib
import io
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_emonavi import cli
from hf_emonavi.cli.train import LEARNT_NOTHING
from hf_emonavi.runs import report
from hf_emonavi.tasks import registry
from hf_emonavi.training import options, schedule
from tests import tiny
from tests.support import tiny as parts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {CHAT_MODEL: "llama", "distilbert/distilbert-base-uncased": "distilbert", "google/flan-t5-small": "t5"}
# The guides that go on from the README's run, and those that need several processes, llama.cpp or the reader's Trainer.
AFTER_A_RUN, TESTED_APART = ("evaluating", "serving"), ("distributed", "export", "trainer")


def blocks(page, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(page, **names):
    ((_, code),) = blocks(page, "python")
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {name: parts.save_model(folder / kind, kind, parts.CHAT_TEMPLATE) for name, kind in STAND_INS.items()}
    config = found[CHAT_MODEL] / "config.json"  # With room for a tool's schema.
    config.write_text(json.dumps(parts.read_json(config) | {"max_position_embeddings": 768}))
    return found | {"Qwen/Qwen2.5-0.5B-Instruct": "qwen2_5"}


def example(page, key, count=10):
    """The page's own row, with as many different prompts."""
    row = json.dumps(json.loads(blocks(page, "json")[0][1]))
    return [json.loads(row.replace(f'{key}": "', f'{key}": "{word} ', 1)) for word in parts.WORDS[:count]]


@pytest.fixture
def follow(models, monkeypatch, capsys):
    """Runs blocks of a page in a folder with the files that the pages name, on tiny models, for an epoch at most."""
    monkeypatch.setattr(schedule, "MAX_EPOCHS", 1)
    monkeypatch.setattr(report, "_plot", lambda *_: "")
    for name, rows in {
        "chats": example("README.md", "content"),
        "test": example("docs/guides/lora.md", "content", 2),
        "calls": example("docs/guides/tools.md", "content", 3),
        "pairs": example("docs/guides/preferences.md", "prompt"),
        "summaries": example("docs/guides/seq2seq.md", "prompt"),
    }.items():
        parts.write_rows(Path(f"{name}.jsonl"), rows)
    (row,) = example("docs/guides/entities.md", "none", 1)
    parts.write_rows(Path("sentences.jsonl"), [row | {"tokens": [word, *row["tokens"][1:]]} for word in parts.WORDS])
    header, *rows = csv.reader(blocks("docs/guides/classifiers.md", "csv")[0][1].splitlines())
    with open("intents.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *([f"{w} {text}", label] for w in "abcde" for text, label in rows)])

    def follow(found):
        for language, text in found:
            for name, stand_in in models.items():
                text = text.replace(name, str(stand_in))
            if re.match(r"# \w+\.(yaml|py)\n", text):
                Path(text.partition("\n")[0].removeprefix("# ")).write_text(text)
            elif language == "python":
                exec(text, {})
            for line in text.replace("\\\n", "").splitlines() if language == "bash" else ():
                program, command, *words = shlex.split(line, comments=True)
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
                short = ["--max_new_tokens", "4"] * (command in ("chat", "generate"))
                status = cli.main([command, *words, *short])  # An epoch of a few rows need not teach anything.
                assert (program, status in (0, LEARNT_NOTHING)) == ("emonavi", True), capsys.readouterr().err

    return follow


def test_the_readmes_commands_and_the_guides_that_go_on_from_them(follow):
    follow(blocks("README.md", "bash"))
    assert Path("whole/model.safetensors").is_file()
    Path("whole").rename("from-the-readme")
    for name in AFTER_A_RUN:
        follow(blocks(f"docs/guides/{name}.md"))


@pytest.mark.parametrize(
    "name", sorted({page.stem for page in (ROOT / "docs/guides").glob("*.md")} - {*AFTER_A_RUN, *TESTED_APART})
)
def test_a_guides_examples(follow, name):
    follow(blocks(f"docs/guides/{name}.md"))
    assert list(Path().rglob("all_results.json"))


def test_the_task_that_the_architecture_page_adds(recipes, tmp_path, monkeypatch):
    ((_, code),) = blocks("docs/reference/architecture.md", "python")
    Path("probability.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    task = importlib.import_module("probability").Probability
    monkeypatch.setattr(registry, "_ALL", (task, *registry._ALL))
    monkeypatch.setitem(registry.TASKS, task.name, task)
    rows = [row | {"label": 0.9 if row["label"] == "colour" else 0.2} for row in parts.labelled(60)]
    run = recipes("full", train_file=parts.write_rows(Path("a.jsonl"), rows), max_steps=40, **parts.BOLD)
    answers = [float(recipes.other("generate", run, "--prompt", text)) for text in ("red blue green", "cat owl dog")]
    assert answers == pytest.approx([0.9, 0.2], abs=0.1)


def test_the_readmes_flag():
    model = tiny.model()
    run("README.md", Trainer=Trainer, TrainingArguments=TrainingArguments, model=model, data=tiny.rows(128))
    assert tiny.held_out_loss(model.cpu()) < 2  # from 3.47


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"^make (\w+)", blocks("README.md", "sh")[0][1], re.MULTILINE)
    assert targets == ["demo", "test"]
    assert all(f"\n{target}:" in (ROOT / "Makefile").read_text() for target in targets)


def test_the_plain_loop():
    torch.manual_seed(0)
    run("docs/reference/optimizer.md")
    torch.testing.assert_close(torch.load("model.pt")["weight"], torch.ones(1, 8), rtol=0, atol=0.05)


def test_the_tangent():
    assert (run("docs/reference/tangents.md")["result"].tangent["w"] > 0).all()


def flags_in(text):
    return set(re.findall(r"--([a-z]\w+)", text)) - {"help"}


def test_the_reference_has_every_flag(capsys):
    recipes, commands = (
        flags_in((ROOT / f"docs/reference/{name}.md").read_text("utf-8")) for name in ("recipes", "commands")
    )
    assert {
        entry.name for entry in dataclasses.fields(options.LayeredOptions)
    } | options.CHANGED_DEFAULTS.keys() <= recipes
    for command in ("data", "eval", "generate", "chat", "merge", "report", "finish", "export"):
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        assert flags_in(capsys.readouterr().out) <= commands | (recipes if command in ("data", "eval") else set())


def test_every_page_is_in_the_readmes_tables():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
