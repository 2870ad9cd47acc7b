"""What is the user's own stays theirs."""

import subprocess

from tests.support import tiny


def test_an_upload_that_follows_gitignore_has_no_row_and_no_local_path(recipes, tmp_path):
    run = recipes("full", max_steps=2, eval_answers=2)
    subprocess.run(["git", "init", "-q"], cwd=run, check=True)
    sent = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=run, text=True).split()
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    model = {"model.safetensors", "config.json", "generation_config.json"}
    assert set(sent) == {".gitignore", "README.md", "all_results.json", *model, *tokenizer}
    for name in sent:
        for private in (tmp_path.parent, "say ", "same command"):
            assert str(private).encode() not in (run / name).read_bytes(), name


def test_the_users_gitignore_stays_and_is_told_what_it_lacks(recipes, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.gitignore").write_text("mine")
    assert (recipes(max_steps=1) / ".gitignore").read_text() == "mine"
    assert "emonavi_run.json" in recipes.messages


def test_report_replaces_its_own_pages_and_no_edited_one(recipes):
    run = recipes(max_steps=1)
    for name in ("report.html", "report.new.html", "report.new.new.html"):
        assert [recipes.other("report", run) for _ in range(2)] == [f"{run / name}\n"] * 2
        (run / name).write_text((run / name).read_text().replace("Training", "My notes"))
    pages = tiny.snapshot(run)
    recipes.other("report", run)
    assert pages.items() <= tiny.snapshot(run).items()
