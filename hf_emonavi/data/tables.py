"""Read a table with a header, from delimited text or from an Excel workbook."""

import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_emonavi.data.layouts import listed
from hf_emonavi.data.records import (
    MAX_PARSED_CHARS,
    MAX_ROW_CHARS,
    HeaderTest,
    Note,
    Number,
    Record,
    Typed,
    check_names,
)
from hf_emonavi.errors import UserError

HEADER_SEARCH_LINES = 20
SEPARATORS = (",", ";", "\t", "|")
MAX_SHEET_BYTES = 2_000_000_000  # A sheet is streamed; the other parts of a workbook are parsed in one piece.
MAX_ROW_BYTES = 30_000_000  # Of XML, since one row or one string is parsed in one piece too.

Cells = Sequence[str]


def read_separator(flag: str | None) -> str | None:
    """The character that --separator names."""
    separator = "\t" if flag in ("tab", "\\t") else flag
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise UserError(f"--separator must be one character or 'tab', and no quote; got {flag!r}.")
    return separator


def has_header(lines: Sequence[str], is_header: HeaderTest, separator: str) -> bool:
    """Whether these are the first lines of a table of several columns."""
    table = [line.rstrip("\n").replace('"', "").split(separator) for line in lines]
    header = _filled(table[_find_header({separator: table}, is_header)[0]]) if table else []
    return len(header) > 1 and is_header(header)


def delimited_records(
    path: Path, lines: Iterator[str], is_header: HeaderTest, separators: Sequence[str], note: Note, verbatim: bool
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    try:
        tables = {by: [next(csv.reader([line], delimiter=by)) for line in top] for by in separators}
    except csv.Error as error:
        raise UserError(f"{path}: not a table ({error}).") from None
    above, separator = _find_header(tables, is_header)
    if any(map(_filled, tables[separator][:above])):
        note(f"{path}: the header is on line {above + 1}; the lines above it are left out.")
    rows = _split_lines(path, itertools.chain(top[above:], lines), above, separator)
    yield from _records(rows, note, verbatim, separator)


def workbook_records(path: Path, is_header: HeaderTest, note: Note, verbatim: bool) -> Iterator[Record]:
    """The rows of the first sheet with a known header. Another sheet may well be a test set, so it is only named."""
    import openpyxl

    try:
        _check_unpacked_size(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles.
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            tops = {sheet: list(itertools.islice(_sheet_rows(sheet, None), HEADER_SEARCH_LINES)) for sheet in sheets}
            headers = {sheet: _find_header({"": top}, is_header)[0] for sheet, top in tops.items() if any(top)}
            known = [sheet for sheet, at in headers.items() if is_header(_filled(tops[sheet][at]))]
            for sheet in (known or list(headers))[:1]:
                if others := [other.title for other in headers if other is not sheet]:
                    note(f"{path}: reading the sheet {sheet.title!r}; not {listed(others)}.")
                if any(map(_filled, tops[sheet][: headers[sheet]])):
                    note(f"{path}: the header is in row {headers[sheet] + 1}; the rows above it are left out.")
                numbered = enumerate(_sheet_rows(sheet, lambda said: note(f"{path}: {said}")), 1)
                rows = itertools.islice(numbered, headers[sheet], None)
                yield from _records(((f"{path}, row {number}", cells) for number, cells in rows), note, verbatim)
    except UserError:
        raise
    except Exception as error:  # What openpyxl raises depends on which part of the file is broken.
        raise UserError(f"{path}: not a readable Excel workbook: {error}") from None


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            limit = MAX_SHEET_BYTES if part.filename.startswith("xl/worksheets/sheet") else MAX_PARSED_CHARS
            if part.file_size > limit:
                raise UserError(f"{path}: {part.filename} unpacks to more than {limit:,} bytes. Save it as CSV.")
            if part.file_size > MAX_ROW_BYTES and re.search(r"worksheets/|sharedStrings", part.filename):
                with archive.open(part) as file:
                    unbroken = 0
                    while block := file.read(1 << 16):
                        unbroken = (
                            0
                            if re.search(rb"</(\w+:)?(row|si)>|<(\w+:)?row [^<>]*/>", block)
                            else unbroken + len(block)
                        )
                        if unbroken > MAX_ROW_BYTES:
                            raise UserError(f"{path}: {part.filename} has a row of more than {MAX_ROW_BYTES:,} bytes.")


def _sheet_rows(sheet: Any, note: Note | None) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    def shown(value: Any) -> str:
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        if isinstance(value, bool | datetime.date | datetime.time):
            return Typed.of(value, str(value).upper())
        if isinstance(value, int | float):
            return Number(f"{value:.15g}" if isinstance(value, float) else value)  # Excel keeps 15 digits.
        return "" if value is None else str(unescape(str(value))).replace("\r\n", "\n")

    sheet.reset_dimensions()  # Some programs state too small a size, and the rows beyond it would be skipped.
    for row in sheet.iter_rows():
        if note and (error := next((cell for cell in row if cell.data_type == "e"), None)):
            note(f"cells that show an error are read as empty (first {error.value} in {error.coordinate}).")
            note = None
        cells = ["" if cell.data_type == "e" else shown(cell.value) for cell in row]
        yield cells if _filled(cells) else []


def _filled(cells: Cells) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _find_header(readings: Mapping[str, Sequence[Cells]], is_header: HeaderTest) -> tuple[int, str]:
    """The header's index and separator; failing that the first line's, so that the error can list its columns."""
    tables = {separator: list(map(_filled, rows)) for separator, rows in readings.items()}
    # A title is narrower than the header, or set apart from it. Otherwise a row may merely hold a column's name.
    candidates = [
        (index, separator)
        for index in range(max(map(len, tables.values())))
        for separator, table in tables.items()
        if table[index] and (all(len(above) < len(table[index]) for above in table[:index]) or not table[index - 1])
    ]
    for index, separator in candidates:
        if is_header(tables[separator][index]):
            return index, separator
    first = [candidate for candidate in candidates if candidate[0] == candidates[0][0]]
    return max(first, key=lambda candidate: len(tables[candidate[1]][candidate[0]]), default=(0, next(iter(tables))))


def _split_lines(path: Path, lines: Iterator[str], above: int, separator: str) -> Iterator[tuple[str, Cells]]:
    first = next(lines, "")
    taken: list[str] = []  # The lines of the row being read.

    def remembered() -> Iterator[str]:
        for line in itertools.chain([first], lines):
            taken.append(line)
            yield line

    spaced = f"{separator} " in first  # As in "prompt, response".
    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True)
    where = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            if separator == "\t" and len(taken) > 1 and all(_is_row(line, len(cells)) for line in taken):
                raise UserError(
                    f"{where}: a quote opens here and closes on line {above + reader.line_num}, so these "
                    f"{len(taken)} lines could be one row or {len(taken)}. If they are {len(taken)}, put both "
                    "cells in double quotes and double the quotes inside them. If they are one, save the table as CSV."
                )
            yield where, cells
            taken.clear()
            where = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{where}: not a valid table row ({error}). Close each quoted cell, and double the quotes inside it."
        ) from None


def _is_row(line: str, width: int) -> bool:
    """Many programs write tab-separated text with no quoting at all."""
    cells = line.split("\t")
    return not line.strip() or (len(cells) == width and bool(cells[0].strip()))


def _records(
    rows: Iterable[tuple[str, Cells]], note: Note, verbatim: bool, separator: str | None = None
) -> Iterator[Record]:
    """The first of the rows is the header. Only delimited text can have a wrong number of cells."""
    rows = iter(rows)
    where, header = next(rows, ("", []))
    named = _filled(header)
    check_names(named, where)
    unnamed_noted, empty = False, list[Record]()
    for where, cells in rows:
        if not _filled(cells):
            empty += [(where, dict.fromkeys(named, ""))] * verbatim  # Those at the end are no rows.
            continue
        yield from empty
        empty.clear()
        if separator and (len(cells) < len(named) or _filled(cells[len(header) :])):
            raise UserError(
                f"{where}: {len(cells)} cells under a header of {len(header)}. "
                f"Put a cell that holds {separator!r} or a line break in double quotes."
            )
        pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
        if verbatim:  # As pandas names them.
            pairs = [
                (name if name.strip() or not cell else f"Unnamed: {at}", cell) for at, (name, cell) in enumerate(pairs)
            ]
        if not unnamed_noted and any(cell.strip() and not name.strip() for name, cell in pairs):
            note(f"{where}: a column with no name is ignored.")
            unnamed_noted = True
        yield where, {name: cell for name, cell in pairs if name.strip()}
