"""The sample rows of the reference are read as it says."""

import re
from pathlib import Path

import pytest

from hf_emonavi.data.rows import kind_of_row
from tests.data.rows import rows_of

PAGE = (Path(__file__).parents[2] / "docs/reference/data.md").read_text(encoding="utf-8")
KINDS = {"every reply": "chat", "the response": "chat", "the calls": "chat", "to prefer a reply": "preference"}
KINDS |= {"the whole text": "text", "the label": "labelled", "each label": "tagged", "each word's tag": "tokens"}
SAMPLES = re.findall(r"^\| [^|]+ \| `(\{.*\})` \| ([a-z][^|]+) \|$", PAGE, re.MULTILINE)


def test_every_kind_has_a_sample():
    assert {learnt for _, learnt in SAMPLES} == KINDS.keys()


@pytest.mark.parametrize(("sample", "learnt"), SAMPLES)
def test_a_sample_is_read_with_nothing_ignored(tmp_path, sample, learnt):
    notes = []
    (row,) = rows_of(tmp_path / "a.jsonl", sample, notes.append)
    assert kind_of_row(row) == KINDS[learnt]
    assert any("tool_calls" in message for message in row["messages"]) == ("tools" in row) == (learnt == "the calls")
    assert not [note for note in notes if "ignored" in note]
