"""A client that sends only the user's turn gets the prompt that was trained."""

import pytest
from transformers import AutoTokenizer

from tests.support import tiny

SYSTEM = 'Say "{{ 7 * 7 }}" %} \\n é 😀\n#} it\'s {% endif %}'
ASK = [{"role": "user", "content": "say red"}]


def prompt(folder, messages):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)


def trained(recipes, tmp_path, system, recipe="lora", out="run"):
    data = tiny.write_rows(tmp_path / f"{out}.jsonl", [row | {"system": system} for row in tiny.counting(12)])
    base = tiny.save_model(tmp_path / "model", chat_template=tiny.CHAT_TEMPLATE)
    return recipes(recipe, out, model_name_or_path=base, train_file=data, max_steps=1)


@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_a_result_and_its_fold_have_it_as_their_default(recipes, tmp_path, recipe):
    folders = [trained(recipes, tmp_path, SYSTEM, recipe)]
    if recipe == "lora":
        recipes.other("merge", folders[0], "--fold", "--output_dir", tmp_path / "whole")
        folders.append(tmp_path / "whole")
    other = [{"role": "system", "content": "other"}, *ASK]
    for folder in folders:
        assert prompt(folder, ASK) == prompt(tmp_path / "model", [{"role": "system", "content": SYSTEM}, *ASK])
        assert prompt(folder, other) == prompt(tmp_path / "model", other)


def test_a_merge_of_runs_with_different_prompts_has_none(recipes, tmp_path):
    runs = [trained(recipes, tmp_path, system, out=system) for system in ("sun", "moon")]
    recipes.other("merge", *runs, "--fold", "--output_dir", tmp_path / "whole")
    assert prompt(tmp_path / "whole", ASK) == prompt(tmp_path / "model", ASK)
