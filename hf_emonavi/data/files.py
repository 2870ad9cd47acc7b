"""Read a data file as a stream of records, with every cell as it was typed."""

import gzip
import io
import itertools
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_emonavi.data import tables
from hf_emonavi.data.conll import conll_records, is_conll
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.records import (
    MAX_DOCUMENT_CHARS,
    MAX_PARSED_CHARS,
    MAX_ROW_CHARS,
    Document,
    HeaderTest,
    Note,
    Record,
    check_length,
    parse_json,
)
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

DOCUMENTS = (".txt", ".md")
TEXTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".conll", *DOCUMENTS)
SUFFIXES = (*TEXTS, *(f"{suffix}.gz" for suffix in TEXTS), ".parquet", ".xlsx", ".xlsm")
_EXPECTED = "Expected an object per line, or a list in a .json file."


def kind_of(path: Path) -> str | None:
    """The suffix that says how to read a file, if it can be read."""
    return next((suffix.removesuffix(".gz") for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def check_file(path: Path) -> None:
    """Refuse a path that is not a file of a known kind."""
    if not path.is_file():
        raise UserError(f"{path}: {'this is a folder, not a file' if path.is_dir() else 'no such file'}.")
    if kind_of(path) is None:
        raise UserError(
            f"{path}: cannot read this kind of file. Its name must end in one of {', '.join(TEXTS)} "
            "(each also with .gz), .parquet or .xlsx."
        )


def read_records(
    path: Path,
    is_header: HeaderTest,
    separator: str | None = None,
    note: Note = logger.info,
    whole: bool = False,
    verbatim: bool = False,
) -> Iterator[Record]:
    """Yield the records of a file. `is_header` recognises a table's header, and with it the separator.

    With `whole`, the file is one document, as a Markdown file always is. With `verbatim`, a table keeps its empty rows
    and its columns that have no name.
    """
    check_file(path)
    kind = kind_of(path)
    if kind == ".parquet":
        from hf_emonavi.data.arrow import parquet_records  # Slow to import.

        yield from parquet_records(path)
    elif kind in (".xlsx", ".xlsm"):
        yield from tables.workbook_records(path, is_header, note, verbatim)
    else:
        try:
            with _open(path) as file:
                yield from _text_records(path, file, ".md" if whole else kind, is_header, separator, note, verbatim)
        except UnicodeError:
            raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path}: not a whole gzip file: {error}") from None


def _open(path: Path) -> TextIO:
    file: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))  # UTF-8, or UTF-16 as Excel writes it.


def _text_records(
    path: Path, file: TextIO, kind: str | None, is_header: HeaderTest, separator: str | None, note: Note, verbatim: bool
) -> Iterator[Record]:
    if kind == ".md":
        yield str(path), {"text": Document(file.read(MAX_DOCUMENT_CHARS + 1))}
        return
    if kind in (".json", ".jsonl", ".ndjson") and _is_one_value(file, kind):
        yield from _json_records(path, file, is_header, note)
        return
    lines = _lines(path, file)
    top = list(itertools.islice(lines, tables.HEADER_SEARCH_LINES))
    lines = itertools.chain(top, lines)
    if kind == ".conll" or (kind in (".txt", ".tsv") and is_conll(top)):
        yield from conll_records(path, lines, note)
        return
    if kind == ".txt" and tables.has_header(top, is_header, separator or "\t"):
        kind = ".tsv"  # Excel gives its tab-separated text the suffix .txt.
    if kind in (".csv", ".tsv"):
        usual = sorted(tables.SEPARATORS, key=lambda candidate: kind == ".tsv" and candidate != "\t")
        yield from tables.delimited_records(path, lines, is_header, [separator] if separator else usual, note, verbatim)
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            text = line.removesuffix("\n")
            yield _record(where, {"text": text} if kind == ".txt" else parse_json(text, where, _EXPECTED))


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        check_length(len(line.removesuffix("\n")), f"{path}, line {number}")
        yield line


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where}: expected an object such as {{"prompt": "...", "response": "..."}}.')
    return where, value


def _is_one_value(file: TextIO, kind: str) -> bool:
    """Whether the file is not JSON Lines. People give either suffix to either."""
    first, _, rest = file.read(MAX_ROW_CHARS + 2).lstrip().partition("\n")
    file.seek(0)
    if kind != ".json" or not first:
        return first.startswith("[")
    return not (first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"))


def _json_records(path: Path, file: TextIO, is_header: HeaderTest, note: Note) -> Iterator[Record]:
    text = file.read(MAX_PARSED_CHARS + 1)
    if len(text) > MAX_PARSED_CHARS:
        raise UserError(f"{path}: a JSON list may have {MAX_PARSED_CHARS:,} characters at most. Use JSON Lines.")
    value = parse_json(text, str(path), _EXPECTED)
    if isinstance(value, dict) and (key := _key_of_rows(path, value, is_header)) is not None:
        if others := [other for other in value if other != key]:
            note(f"{path}: reading the list under {listed([key])}; not {listed(others)}.")
        value = value[key]
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _record(f"{path}, item {number}", item)


def _key_of_rows(path: Path, value: dict[str, Any], is_header: HeaderTest) -> str | None:
    """The key that holds the rows, unless the object is a row itself."""
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    known = [key for key in lists if is_header(list(value[key][0]))]
    keys = known or ([] if is_header(list(value)) else lists)
    if len(keys) > 1:
        raise UserError(f"{path}: {listed(keys)} could each hold the rows. Save each list as a file of its own.")
    return keys[0] if keys else None
