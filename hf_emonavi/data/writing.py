"""Write rows as CSV, Excel or JSON Lines, so that a spreadsheet takes no text for a formula."""

import csv
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_emonavi.data.records import Number, Typed, as_written
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

Rows = Sequence[dict[str, Any]]

MARKED = (
    "%d cells of %s begin with an apostrophe, or else a spreadsheet would run them as formulas. "
    "An .xlsx or .jsonl file has them unchanged."
)
MOST_IN_A_CELL = 32_767  # Excel's limit, in characters.
FORMULA = re.compile(r"\s*[=@]|\s*[+-](?![\d.,]*(e[+-]?\d+)?$)|[\t\r]", re.IGNORECASE)  # A signed number is none.
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # Excel spells these _x000B_.


def write_rows(rows: Rows, path: Path, only_try: bool = False) -> None:
    """The suffix gives the format. An earlier file stays until the new one is whole, and with `only_try` for good."""
    writers = {".csv": _write_delimited, ".tsv": _write_delimited, ".xlsx": _write_workbook, ".jsonl": _write_lines}
    if (write := writers.get(path.suffix.lower())) is None or path.is_dir():
        raise UserError(f"{path} must be a file whose name ends in one of {', '.join(writers)}.")
    partial = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(rows, partial)
            if not only_try:
                partial.replace(path)
                if write is _write_delimited and (count := sum(_is_formula(c) for row in _cells(rows) for c in row)):
                    logger.warning(MARKED, count, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _write_lines(rows: Rows, path: Path) -> None:
    path.write_text("".join(f"{as_written(row)}\n" for row in rows), encoding="utf-8")


def _cells(rows: Rows) -> list[list[Any]]:
    """The header, then the rows. A list or an object is spelt as JSON."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    plain = [json.loads(as_written(row)) | {k: v for k, v in row.items() if _stays_text(v)} for row in rows]
    return [names] + [
        [
            json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell
            for cell in map(row.get, names)
        ]
        for row in plain
    ]


def _stays_text(value: Any) -> bool:
    """A long number, such as an id, does too: a spreadsheet keeps 15 digits."""
    return isinstance(value, Typed) or (isinstance(value, Number) and len(value) > 15)


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and bool(FORMULA.match(cell))


def _write_delimited(rows: Rows, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:  # Excel needs the mark.
        csv.writer(file, "excel-tab" if path.suffix.lower() == ".tsv" else "excel").writerows(
            [f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in _cells(rows)
        )


def _write_workbook(rows: Rows, path: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    for number, row in enumerate(_cells(rows), 1):
        for place, value in enumerate(row, 1):
            if isinstance(value, Typed) or not isinstance(value, str):
                sheet.cell(number, place, getattr(value, "value", value))
            elif len(text := NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value)) > MOST_IN_A_CELL:
                raise UserError(f"Row {number} has a cell of over {MOST_IN_A_CELL:,} characters. Write .csv instead.")
            elif text:
                sheet.cell(number, place, text).data_type = "s"
    book.save(path)
