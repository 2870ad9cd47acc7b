"""The user's own row, which a metric function is given."""

import datetime
import json

import openpyxl
import pandas

from hf_emonavi.data.records import MAX_ROW_CHARS
from tests.data.rows import source_of


def fields(source):
    return list(map(json.loads, source.rows["fields"]))


def test_every_column_is_kept_with_its_type_and_changes_no_identity(tmp_path):
    extra = {"id": "007", "tests": [{"n": 1.5, "ok": True}], "none": None, "half": "\ud800"}
    record = {"Prompt": "a", "response": 4}
    source = source_of(tmp_path / "a.jsonl", [record | extra])
    assert fields(source) == [record | extra]
    assert source.identity() == source_of(tmp_path / "b.jsonl", [record]).identity()


def test_what_json_cannot_hold_is_text_and_a_field_past_the_limit_is_null(tmp_path):
    record = {"text": "a", "day": datetime.date(2024, 2, 1), "far": float("inf"), "page": "x" * (MAX_ROW_CHARS + 1)}
    pandas.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
    assert fields(source_of(tmp_path / "a.parquet")) == [{"text": "a", "day": "2024-02-01", "far": "inf", "page": None}]


def test_a_workbook_has_numbers_and_a_csv_file_only_text(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "n", "x"], ["a", 7, 1.5]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert fields(source_of(tmp_path / "a.xlsx")) == [{"text": "a", "n": 7, "x": 1.5}]
    assert fields(source_of(tmp_path / "a.csv", "text,n\na,007")) == [{"text": "a", "n": "007"}]
