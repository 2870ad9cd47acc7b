"""`emonavi generate --output`."""

import json

import pandas
import pytest

from hf_emonavi.cli.trying import Responder
from tests.support import tiny

READERS = {".csv": pandas.read_csv, ".xlsx": pandas.read_excel}


def test_a_table_comes_back_row_for_row_with_every_column(recipes, tmp_path):
    run = recipes(
        "full", train_file=tiny.write_rows(tmp_path / "a.jsonl", tiny.labelled(60)), max_steps=30, **tiny.BOLD
    )
    source = tmp_path / "new.csv"
    source.write_text(",Text,prediction\n0,red green blue red,x\n1,,y\n,,\n3,cat dog,z\n,,\n")
    for suffix, read in READERS.items():
        assert not recipes.other("generate", run, "--prompts_file", source, "--output", tmp_path / f"out{suffix}")
        assert "2 of 4 rows have no prompt" in recipes.messages
        table = read(tmp_path / f"out{suffix}", dtype=str, keep_default_na=False)
        assert [0.5 < float(cell) <= 1 for cell in table.pop("confidence") if cell] == [True, True]
        assert table.to_dict("list") == {
            "Unnamed: 0": ["0", "1", "", "3"],
            "Text": ["red green blue red", "", "", "cat dog"],
            "prediction": ["x", "y", "", "z"],
            "prediction_2": ["colour", "", "", "NA"],
        }


def test_json_lines_keep_their_types_and_get_the_answers_that_are_printed(recipes, llama, tmp_path):
    rows = [{"id": 1.5, "prompt": "say red green"}, {"id": [2]}, {"id": None, "prompt": "say"}]
    flags = ["--prompts_file", tiny.write_rows(tmp_path / "a.jsonl", rows), "--max_new_tokens", 3]
    first, last = (json.loads(line)["response"] for line in recipes.other("generate", llama, *flags).splitlines())
    recipes.other("generate", llama, *flags, "--output", tmp_path / "new/b.jsonl")
    written = list(map(json.loads, (tmp_path / "new/b.jsonl").read_bytes().splitlines()))
    assert written == [row | {"prediction": answer} for row, answer in zip(rows, [first, None, last], strict=True)]
    assert first != last


@pytest.mark.parametrize(
    ("output", "cause"),
    [("a.csv", "is the file of prompts"), ("b.pdf", "ends in one of .csv"), ("a.csv/b.csv", "Cannot write")],
)
def test_a_bad_output_is_refused_before_any_answer(recipes, llama, tmp_path, monkeypatch, output, cause):
    monkeypatch.setattr(Responder, "load", None)
    (tmp_path / "a.csv").write_text("prompt\nsay\n")
    recipes.other("generate", llama, "--prompts_file", tmp_path / "a.csv", "--output", tmp_path / output, status=1)
    assert cause in recipes.messages
    assert (tmp_path / "a.csv").read_text() == "prompt\nsay\n"


def test_the_runs_own_columns_are_read_before_the_usual_ones(recipes, tmp_path, monkeypatch):
    rows = [{"The Message": row["text"], "Reply": "moon", "label": row["label"]} for row in tiny.labelled(12)]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    run = recipes(train_file=data, text_column="The Message", pair_column="Reply", max_steps=1)
    asked, respond = [], Responder.__call__
    monkeypatch.setattr(Responder, "__call__", lambda self, prompts: asked.extend(prompts) or respond(self, prompts))
    for row in ({"text": "no", "The Message": "red", "Reply": "sun"}, {"text": "cat", "text_pair": "dog"}):
        recipes.other("generate", run, "--prompts_file", tiny.write_rows(tmp_path / "b.jsonl", [row]))
    assert [(prompt.text, prompt.pair) for prompt in asked] == [("red", "sun"), ("cat", "dog")]
