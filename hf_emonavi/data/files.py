"""Read a data file as a stream of records, with every cell as it was typed."""

import csv
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

MAX_ROW_CHARS = 1_000_000
MAX_JSON_CHARS = 200_000_000  # A .json file is parsed in one piece; the other formats are streamed.
MAX_NESTING = 32
HEADER_SEARCH_LINES = 20
SEPARATORS = (",", ";", "\t", "|")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")

Record = tuple[str, dict[str, Any]]
"""Where a record stands, for messages, and its fields."""

HeaderTest = Callable[[Sequence[str]], bool]


def check_file(path: Path) -> None:
    """Refuse a path that is not a file of a known kind."""
    if not path.is_file():
        raise UserError(f"{path}: {'this is a folder, not a file' if path.is_dir() else 'no such file'}.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: cannot read this kind of file. Its name must end in one of {', '.join(SUFFIXES)}.")


def read_separator(flag: str | None) -> str | None:
    """The character that --separator names."""
    separator = "\t" if flag in ("tab", "\\t") else flag
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise UserError(f"--separator must be one character or 'tab', and no quote; got {flag!r}.")
    return separator


def read_records(path: Path, is_header: HeaderTest, separator: str | None = None) -> Iterator[Record]:
    """Yield the records of a file. `is_header` recognises a table's header, and with it the separator."""
    check_file(path)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        from hf_emonavi.data.arrow import parquet_records

        yield from parquet_records(path)
        return
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(path, _lines(path, file), is_header, separator)
            elif suffix == ".txt":
                for number, line in enumerate(_lines(path, file), 1):
                    if line.strip():
                        yield f"{path}, line {number}", {"text": line.removesuffix("\n")}
            elif suffix == ".json" and _opens_a_list(file):
                yield from _json_list(path, file)
            else:
                for number, line in enumerate(_lines(path, file), 1):
                    if line.strip():
                        yield _record(f"{path}, line {number}", parse_json(line, f"{path}, line {number}"))
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None


def parse_json(text: str, where: str) -> Any:
    """Parse JSON, keeping each number as the text that was typed."""
    too_deep = UserError(f"{where}: lists and objects are nested more than {MAX_NESTING} deep.")
    try:
        value = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.rstrip() else f"character {error.pos + 1}"
        raise UserError(
            f"{where}: not valid JSON at {place} ({error.msg}). Expected an object per line, or a list in a .json file."
        ) from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = list(itertools.chain.from_iterable(containers))
        if not level:
            break
    if any(map(_nests, level)):
        raise too_deep
    return value


def _nests(value: Any) -> bool:
    return isinstance(value, list | dict)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_ROW_CHARS:
            raise UserError(f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARS:,} characters.")
        yield line


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where}: expected an object such as {{"prompt": "...", "response": "..."}}.')
    return where, value


def _opens_a_list(file: TextIO) -> bool:
    start = file.read(4096).lstrip()
    file.seek(0)
    return start.startswith("[")


def _json_list(path: Path, file: TextIO) -> Iterator[Record]:
    text = file.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise UserError(f"{path}: a JSON list may have {MAX_JSON_CHARS:,} characters at most. Use JSON Lines.")
    for number, value in enumerate(parse_json(text, str(path)), 1):
        yield _record(f"{path}, item {number}", value)


def _find_header(lines: Sequence[str], is_header: HeaderTest, separators: Sequence[str]) -> tuple[int, str]:
    """The header's index and separator; failing that the first line's, so that the error can list its columns."""
    tables = {
        separator: [[cell for cell in next(csv.reader([line], delimiter=separator)) if cell.strip()] for line in lines]
        for separator in separators
    }
    # A title is narrower than the header, or set apart from it. Otherwise a row may merely hold a column's name.
    candidates = [
        (index, separator)
        for index in range(len(lines))
        for separator, table in tables.items()
        if table[index] and (all(len(above) < len(table[index]) for above in table[:index]) or not table[index - 1])
    ]
    for index, separator in candidates:
        if is_header(tables[separator][index]):
            return index, separator
    first = [candidate for candidate in candidates if candidate[0] == candidates[0][0]]
    return max(first, key=lambda candidate: len(tables[candidate[1]][candidate[0]]), default=(0, separators[0]))


def _table(path: Path, lines: Iterator[str], is_header: HeaderTest, separator: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    usual = sorted(SEPARATORS, key=lambda candidate: candidate != "\t") if path.suffix.lower() == ".tsv" else SEPARATORS
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    where = f"{path}, line 1"
    try:
        above, separator = _find_header(top, is_header, [separator] if separator else usual)
        if any(line.strip() for line in top[:above]):
            logger.info("%s: the header is on line %d; the lines above it are left out.", path, above + 1)
        spaced = any(f"{separator} " in line for line in top[above : above + 1])  # As in "prompt, response".
        rest = itertools.chain(top[above:], lines)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=spaced, strict=True)
        header = next(reader, [])
        named = [name for name in header if name.strip()]
        if repeated := sorted({name for name in named if named.count(name) > 1}):
            raise UserError(f"{path}, line {above + 1}: the header names {repeated[0]!r} more than once.")
        while True:
            where = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < len(named) or any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}. "
                    f"Put a cell that holds {separator!r} or a line break in double quotes."
                )
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise UserError(
            f"{where}: not a valid table row ({error}). Close each quoted cell, and double the quotes inside it."
        ) from None
