"""Stream the rows of several files or splits. Text files need no `datasets`, which is slow to import."""

from collections.abc import Iterator, Sequence
from typing import Any

from hf_emonavi.data.converting import to_rows
from hf_emonavi.data.files import read_records
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.omissions import Omissions
from hf_emonavi.data.paths import File, Part
from hf_emonavi.data.records import Note, Record
from hf_emonavi.data.rows import Row, kind_of_row
from hf_emonavi.errors import UserError

NOTHING_TO_TRAIN = "nothing to train on, as every row has an empty prompt, response, text or label."
_KINDS = {"chat": "a chat", "text": "plain text", "labelled": "a labelled text"}
_KINDS |= {"tagged": "a text with a list of labels", "preference": "a pair of replies", "tokens": "tagged words"}


def name_of(parts: Sequence[Part]) -> str:
    first = parts[0].name
    return first if len(parts) == 1 else f"{first} and {len(parts) - 1:,} more"


def read_rows(parts: Sequence[Part], columns: Columns, separator: str | None, note: Note) -> Iterator[tuple[str, Row]]:
    """Each row, and where it stands."""
    return ((where, row) for where, row, _ in rows_with_fields(parts, columns, separator, note))


def rows_with_fields(
    parts: Sequence[Part], columns: Columns, separator: str | None, note: Note
) -> Iterator[tuple[str, Row, dict[str, Any]]]:
    """Each row with the record that it was made of. Each file may have its own layout, but all are for one task."""
    omissions = Omissions(note)
    first: tuple[str, str] | None = None
    for part in parts:
        records = _records(part, columns, separator, note)
        for where, row, fields in to_rows(records, columns, name_of([part]), omissions):
            if kind := kind_of_row(row):
                first = first or (kind, where)
                if kind != first[0]:
                    raise UserError(f"{where} is {_KINDS[kind]}, but {first[1]} is {_KINDS[first[0]]}. Train on one.")
            yield where, row, fields


def _records(part: Part, columns: Columns, separator: str | None, note: Note) -> Iterator[Record]:
    if not isinstance(part, File):
        from hf_emonavi.data.arrow import split_records

        yield from split_records(part.dataset, part.name)
        return
    line = f"{part.path}, line"
    row = line if part.name == str(part.path) else f"{part.name}, row"
    try:
        for where, fields in read_records(part.path, columns.accepts, separator, note, part.whole):
            yield where.replace(line, row), fields
    except UserError as error:
        raise UserError(str(error).replace(line, row)) from None
