"""Data in memory, Parquet files and workbooks: values as they print, and sizes that are known before unpacking."""

import datetime
import decimal
import json
import tracemalloc
import zipfile

import datasets
import numpy
import openpyxl
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from hf_emonavi.data import arrow, tables
from hf_emonavi.data.in_memory import as_files
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.paths import find_parts
from hf_emonavi.data.sources import load_source
from hf_emonavi.errors import UserError
from tests.data.rows import rows_of


def from_memory(data):
    return load_source(find_parts(DataOptions(train_file=as_files(data, "train_file")), print)[0], Columns())


def replies(rows):
    return [row["messages"][1]["content"] for row in rows if row["messages"]]


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float64"])
def test_a_float_is_trained_as_it_prints(tmp_path, dtype):
    frame = pandas.DataFrame({"prompt": ["a", "b"], "response": pandas.Series([19.99, None], dtype=dtype)})
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, datasets.Dataset.from_pandas(frame), tmp_path / "a.parquet"):
        assert replies(from_memory(data).each()) == ["19.99"]


def test_floats_inside_objects_decimals_and_dates_print_too(tmp_path):
    record = {"prompt": "a", "response": {"one": numpy.float32(19.99), "all": numpy.float32([0.1])}}
    for data in ([record], datasets.Dataset.from_list([record])):
        assert list(map(json.loads, replies(from_memory(data).each()))) == [{"one": 19.99, "all": [0.1]}]
    for value, text in ((decimal.Decimal("1.50"), "1.50"), (datetime.date(2024, 2, 1), "2024-02-01")):
        frame = pandas.DataFrame({"prompt": ["a"], "response": [value]})
        frame.to_parquet(tmp_path / "a.parquet")
        assert replies(from_memory(frame).each()) == replies(rows_of(tmp_path / "a.parquet")) == [text]


def test_two_columns_of_one_name_are_refused(tmp_path):
    names = ["prompt", "response", "response"]
    parquet.write_table(pyarrow.table([["a"], ["b"], ["c"]], names), tmp_path / "a.parquet")
    for data in (pandas.DataFrame([["a", "b", "c"]], columns=names), tmp_path / "a.parquet"):
        with pytest.raises(UserError, match="'response' more than once"):
            from_memory(data)
    with pytest.raises(UserError, match="line 1: an object has two values for 'response'"):
        rows_of(tmp_path / "a.jsonl", '{"prompt": "a", "response": "b", "response": "c"}')


def test_no_rows_is_an_error_that_says_so(tmp_path):
    empty = datasets.Dataset.from_dict({"text": []})
    empty.save_to_disk(tmp_path / "saved")
    for data in (empty, datasets.DatasetDict(train=empty), pandas.DataFrame(), [], tmp_path / "saved"):
        with pytest.raises(UserError, match="no rows"):
            from_memory(data)


@pytest.mark.parametrize("form", [list, pandas.DataFrame, datasets.Dataset.from_list])
@pytest.mark.parametrize("turn", [{"role": "cat", "content": "a"}, {"role": "user", "content": "a" * 1_000_001}])
def test_an_error_names_the_users_row_and_no_cache_file(form, turn):
    with pytest.raises(UserError, match=r"^the data, row 2\b"):
        from_memory(form([{"messages": [{"role": "user", "content": "a"}]}, {"messages": [turn]}]))


def changed_workbook(path, part, change):
    book = openpyxl.Workbook()
    for cell in ("text", "CELL"):
        book.active.append([cell])
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, change(content) if part in name else content)
    return path


def test_a_huge_cell_in_a_workbook_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_BYTES", 200_000)
    path = changed_workbook(tmp_path / "a.xlsx", "xl/", lambda xml: xml.replace(b"CELL", b"a" * 20_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a.xlsx: .* has a row of more than"):
            rows_of(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    many = b'<row><c t="inlineStr"><is><t>%b</t></is></c></row>' % (b"a" * 1000) * 500 + b"</sheetData>"
    assert len(rows_of(changed_workbook(path, "sheet1", lambda xml: xml.replace(b"</sheetData>", many)))) == 501


@pytest.mark.parametrize("part", ["Content_Types", "workbook.xml", "sheet1", "styles"])
@pytest.mark.parametrize("content", [b"", b"<a/>", b"<a"])
def test_a_broken_workbook_is_named(tmp_path, part, content):
    path = changed_workbook(tmp_path / "a.xlsx", part, lambda xml: content)
    if (part, content) == ("styles", b"<a/>"):
        assert [row["text"] for row in rows_of(path)] == ["CELL"]
    else:
        with pytest.raises(UserError, match=r"a\.xlsx"):
            rows_of(path)


@pytest.mark.parametrize("cells", [["a" * 5_000_000], [[0] * 1_000_001]])
def test_a_parquet_file_that_unpacks_to_too_much_is_refused_from_its_footer(tmp_path, monkeypatch, cells):
    monkeypatch.setattr(arrow, "BATCH_BYTES", 1_000_000)
    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", lambda *_: pytest.fail("unpacked"))
    parquet.write_table(pyarrow.table({"text": cells}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(UserError, match=r"a.parquet: the column 'text.*too much to read at once"):
        rows_of(tmp_path / "a.parquet")


def test_a_long_value_that_every_row_repeats_is_not_unpacked_for_all(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_BYTES", 5_000_000)
    column = pyarrow.DictionaryArray.from_arrays([0] * 100, ["a" * 2_000_000])
    parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="row 1, field 'text': longer than the limit"):
            rows_of(tmp_path / "a.parquet")
        assert tracemalloc.get_traced_memory()[1] < 40_000_000  # All rows would take 200 MB.
    finally:
        tracemalloc.stop()
