import csv
import datetime
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.data.files import read_records
from hf_emonavi.data.records import Number
from hf_emonavi.data.writing import write_rows
from hf_emonavi.errors import UserError

FORMULAS = ["=1+1", " =A1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
@given(st.lists(st.lists(st.sampled_from([*'aé東,;"\n\x0b ', "_x0041_"])).map("".join), min_size=1, max_size=3))
def test_text_reads_back_as_it_was(tmp_path_factory, suffix, texts):
    path, rows = tmp_path_factory.mktemp("out") / f"a{suffix}", [{"id": "007", "text": f"a{text}"} for text in texts]
    write_rows(rows, path)
    assert [row for _, row in read_records(path, lambda names: "id" in names)] == rows


def test_a_spreadsheet_gets_no_formula_and_keeps_its_numbers(tmp_path):
    values = [*FORMULAS, "-2.5", Number("3.5"), Number("12345678901234567890"), ["a", Number("1")]]
    for name in ("a.csv", "a.xlsx", "a.jsonl"):
        write_rows([{"=name": value} for value in values], tmp_path / name)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        expected = [*(f"'{text}" for text in ["=name", *FORMULAS]), "-2.5", "3.5", "12345678901234567890", '["a", 1]']
        assert [cell for (cell,) in csv.reader(file)] == expected
    cells = [cell for (cell,) in openpyxl.load_workbook(tmp_path / "a.xlsx").active]
    assert [cell.value for cell in cells] == ["=name", *FORMULAS, "-2.5", 3.5, "12345678901234567890", '["a", 1]']
    assert "f" not in {cell.data_type for cell in cells}
    assert json.loads((tmp_path / "a.jsonl").read_text().partition("\n")[0]) == {"=name": "=1+1"}


def test_a_cell_that_excel_would_cut_is_refused_and_the_earlier_file_stays(tmp_path):
    (path := tmp_path / "a.xlsx").write_text("earlier")
    with pytest.raises(UserError, match="Row 2 has a cell of over 32,767 characters"):
        write_rows([{"text": "a" * 40_000}], path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["earlier"]


def test_a_workbooks_dates_and_truth_values_keep_their_types(tmp_path):
    cells, book = (
        [True, datetime.datetime(2025, 3, 1), datetime.datetime(2025, 3, 1, 9, 30), "TRUE"],
        openpyxl.Workbook(),
    )
    for row in (["id", "day", "when", "word"], cells):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    write_rows([row for _, row in read_records(tmp_path / "a.xlsx", lambda names: "id" in names)], tmp_path / "b.xlsx")
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "b.xlsx").active[2]] == cells
