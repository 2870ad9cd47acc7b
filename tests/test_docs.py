"""The examples in the README and the docs run as written, and their links lead somewhere."""

import io
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_emonavi import cli
from tests import tiny
from tests.data.conftest import private_datasets_cache  # noqa: F401
from tests.recipes import tiny as recipe_parts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(page, **names):
    (code,) = blocks(page, "python")
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_flag():
    model = tiny.model()
    run("README.md", Trainer=Trainer, TrainingArguments=TrainingArguments, model=model, data=tiny.rows(128))
    assert tiny.held_out_loss(model.cpu()) < 2  # from 3.47


def test_the_readmes_commands(tmp_path, capsys):
    model = recipe_parts.save_model(tmp_path / "model")
    recipe_parts.write_rows(tmp_path / "rows.jsonl", recipe_parts.counting(40))
    for line in blocks("README.md", "bash")[1].splitlines():
        program, *words = shlex.split(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
        assert (program, cli.main(words)) == ("emonavi", 0), capsys.readouterr().err
    assert run("docs/guides/lora.md")["model"].peft_config["default"].r == 16


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"^make (\w+)", blocks("README.md", "bash")[0], re.MULTILINE)
    assert targets == ["demo", "test"]
    assert all(f"\n{target}:" in (ROOT / "Makefile").read_text() for target in targets)


def test_the_plain_loop():
    torch.manual_seed(0)
    run("docs/reference/optimizer.md")
    torch.testing.assert_close(torch.load("model.pt")["weight"], torch.ones(1, 8), rtol=0, atol=0.05)


def test_the_tangent():
    assert (run("docs/reference/tangents.md")["result"].tangent["w"] > 0).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_guides_from_python_to_a_folded_model(tmp_path, capsys, monkeypatch):
    model = recipe_parts.save_model(tmp_path / "model", chat_template=recipe_parts.CHAT_TEMPLATE)
    recipe_parts.write_rows(tmp_path / "rows.jsonl", recipe_parts.counting(4))
    (code,) = blocks("docs/guides/python.md", "python")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).replace("runs/sums", "runs/lora"), {})
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for line in "".join(
        [*blocks("docs/guides/evaluating.md", "bash"), *blocks("docs/guides/serving.md", "bash")]
    ).splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0, capsys.readouterr().err
    assert (tmp_path / "whole/model.safetensors").is_file()
