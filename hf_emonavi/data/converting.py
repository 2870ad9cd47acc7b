"""Turn the records of a file, in any accepted layout, into rows."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from hf_emonavi.data.chat_rows import chat_row, preference_row
from hf_emonavi.data.label_cells import LabelCells, check_plain_text
from hf_emonavi.data.layouts import OPTIONAL, Columns, listed, plain
from hf_emonavi.data.messages import as_message_list, refuse_media
from hf_emonavi.data.omissions import BrokenRowError, Omissions
from hf_emonavi.data.records import MAX_DOCUMENT_CHARS, Record, as_text, check_length, is_blank, structure
from hf_emonavi.data.rows import Row, Values
from hf_emonavi.errors import UserError

SAMPLE_ROWS = 200
_REJECTING = {"verdict": (["false"], ["true"]), "weight": (["0", "0.0"], ["1", "1.0"])}


def to_rows(
    records: Iterable[Record], columns: Columns, source: str, omissions: Omissions
) -> Iterator[tuple[str, Row, dict[str, Any]]]:
    """Yield one row per record, between the record's place and its fields. The first record decides the layout."""
    records = iter(records)
    if not (top := list(itertools.islice(records, 1))):
        raise UserError(f"{source} has no rows.")
    names = set(top[0][1])
    first = layout = _layout(top[0][1], columns, {}, top[0][0])
    top += _sample(records) if "text" in first else []
    if first.keys() == {"text"} and columns.text is None:
        check_plain_text([fields for _, fields in top], first["text"], source)
    cells = LabelCells((fields.get(first.get("label", "")) for _, fields in top), columns.label_separator)
    count = 0
    for where, fields in itertools.chain(top, records):
        if fields.keys() != names:  # In JSON, a row may leave out an optional field.
            names, layout = set(fields), _layout(fields, columns, first, where)
        for name, value in fields.items():
            if name not in layout.values() and not is_blank(value):
                if columns.text is None:
                    refuse_media(name, where)
                omissions.field(name, where)
        values = {part: (fields[name], f"{where}, field {name!r}") for part, name in layout.items()}
        if ticks := {name: values.pop(part)[0] for part, name in layout.items() if part.startswith("label ")}:
            values["label"] = (ticks, where)
        reasons = (
            _rejection(part, layout[part], values[part][0], where, omissions) for part in _REJECTING if part in values
        )
        try:
            if reason := next(filter(None, reasons), None):
                row = Row(messages=[], text="", label="", skipped=reason)
                omissions.count(f"are left out, as {reason}", where)
            elif "text" in values:
                row = _text_row(values, cells)
            elif "words" in values:
                row = _token_row(values, where)
            else:
                row = (preference_row if "rejected" in values else chat_row)(values, where, omissions)
        except BrokenRowError as error:
            row = Row(messages=[], text="", label="", skipped=str(error))
            omissions.count(f"are left out, as {error}", where, error.example, broken=True)
        if (count := count + 1) > len(top):
            row.pop("classes", None)
        yield where, row, fields
    omissions.end_file(source, count)


def _sample(records: Iterator[Record]) -> Iterator[Record]:
    """The next records, and fewer of them if they are long."""
    length = 0
    for record in itertools.islice(records, SAMPLE_ROWS):
        yield record
        if (length := length + len(repr(record))) > MAX_DOCUMENT_CHARS:
            return


def _layout(fields: dict[str, Any], columns: Columns, first: dict[str, str], where: str) -> dict[str, str]:
    def aligned(*pair: str) -> bool:
        words, tags = (structure(fields[name]) for name in pair)
        return "words" in first or (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags))

    names = list(fields)
    required = {part: name for part, name in first.items() if part not in OPTIONAL}
    for name in required.values():
        if name not in names:
            raise UserError(f"{where}: no field {name!r}, which the first row has. It has {listed(names)}.")
    layout = columns.layout(names, where, aligned)
    if first and required.keys() != layout.keys() - OPTIONAL:
        raise UserError(f"{where}: its fields {listed(names)} are another layout than the first row's.")
    return layout


def _text_row(values: Values, label_cells: LabelCells) -> Row:
    labels = label_cells.read(*values["label"]) if "label" in values else None
    cells = {part: as_text(*value) for part, value in values.items() if part != "label" or labels is None}
    if not all(cell.strip() for cell in cells.values()):
        return Row(messages=[], text="", label="")
    if "label" not in values and as_message_list(cells["text"]):
        raise BrokenRowError("a list of messages must be in a column named 'messages'", cells["text"])
    row = Row(messages=[], text=cells["text"], label=cells.get("label", "").strip())
    if "pair" in cells:
        row["pair"] = cells["pair"]
    if labels is not None:
        row["labels"] = labels[0]
        if labels[1]:
            row["classes"] = labels[1]
    return row


def _token_row(values: Values, where: str) -> Row:
    def items(value: Any, place: str) -> list[str]:
        if not isinstance(value := structure(value), list) and as_text(value, place).strip():
            raise UserError(f'{place}: expected a list such as ["a", "b"]; found {listed([as_text(value, place)])}.')
        return [as_text(item, place) for item in value] if isinstance(value, list) else []

    words, tags = items(*values["words"]), [tag.strip() for tag in items(*values["tags"])]
    if not any(tags):
        return Row(messages=[], text="", label="")
    if len(words) != len(tags):
        raise UserError(f"{where}: {len(words):,} words but {len(tags):,} tags. Each word needs one tag.")
    if "" in tags:
        raise UserError(f"{where}: the word {listed([words[tags.index('')]])} has no tag.")
    check_length(sum(map(len, words + tags)), where)
    return Row(messages=[], text="", label="", words=words, tags=tags)


def _rejection(part: str, name: str, value: Any, where: str, omissions: Omissions) -> str:
    """A row's `weight` may be 0. In TRL's unpaired preferences, a false `label` marks a reply not to give."""
    bad, good = _REJECTING[part]
    verdict = plain(str(value))
    if verdict not in bad + good and not is_blank(value):
        omissions.field(name, where)
    return f"their {name!r} is {bad[0]}" if verdict in bad else ""
