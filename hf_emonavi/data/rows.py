"""Turn records of any accepted layout into rows: a chat, a text, or a text with a label."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from hf_emonavi.data.files import MAX_ROW_CHARS, Record, parse_json
from hf_emonavi.data.layouts import Columns, listed, plain
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Message(TypedDict):
    role: str
    content: str


class Row(TypedDict):
    """Either `messages` or `text` is filled, and `label` only with `text`. None is, if there is nothing to learn."""

    messages: list[Message]
    text: str
    label: str


def to_rows(records: Iterable[Record], columns: Columns, source: str) -> Iterator[Row]:
    """Yield one row per record. The first record decides the layout."""
    names: set[str] = set()
    first: dict[str, str] = {}
    layout: dict[str, str] = {}
    for where, fields in records:
        if fields.keys() != names:  # In JSON, a row may leave out an optional field, or be the first to have it.
            names, layout = set(fields), _layout(list(fields), columns, first, where)
        if not first:
            first = layout
            if unused := [name for name in fields if name not in layout.values()]:
                logger.info("%s: reading %s; not %s.", source, listed(list(layout.values())), listed(unused))
        yield _row({part: (fields[name], f"{where}, field {name!r}") for part, name in layout.items()})
    if not first:
        raise UserError(f"{source} has no rows.")


def is_reply(message: Message) -> bool:
    """Whether the model is to learn this message."""
    return message["role"] == "assistant" and bool(message["content"].strip())


def _layout(names: list[str], columns: Columns, first: dict[str, str], where: str) -> dict[str, str]:
    required = {part: name for part, name in first.items() if part not in ("system", "input")}
    for name in required.values():
        if name not in names:
            raise UserError(f"{where}: no field {name!r}, which the first row has. It has {listed(names)}.")
    layout = columns.layout(names, where)
    if first and not required.keys() == layout.keys() - {"system", "input"}:
        raise UserError(f"{where}: its fields {listed(names)} are another layout than the first row's.")
    return layout


def _row(values: dict[str, tuple[Any, str]]) -> Row:
    cells = {part: _text(*value) for part, value in values.items() if part != "messages"}
    if "text" in cells:
        usable = all(cell.strip() for cell in cells.values())
        label = cells.get("label", "").strip()
        return Row(messages=[], text=cells["text"] if usable else "", label=label if usable else "")
    if "messages" in values:
        messages = _messages(*values["messages"])
    else:
        prompt = "\n\n".join(cells[part] for part in ("prompt", "input") if cells.get(part, "").strip())
        exchange = [Message(role="user", content=prompt), Message(role="assistant", content=cells["response"])]
        messages = exchange if prompt else []
    if cells.get("system", "").strip() and messages and messages[0]["role"] != "system":
        messages.insert(0, Message(role="system", content=cells["system"]))
    # Nothing after the last reply carries a loss.
    end = max((at + 1 for at, message in enumerate(messages) if is_reply(message)), default=0)
    return Row(messages=messages[:end], text="", label="")


def _text(value: Any, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found a {type(value).__name__}.")
    if len(value) > MAX_ROW_CHARS:
        raise UserError(f"{where}: longer than the limit of {MAX_ROW_CHARS:,} characters.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: character {error.start + 1} is half of a Unicode surrogate pair.") from None
    return value


def _messages(value: Any, where: str) -> list[Message]:
    if isinstance(value, str):  # A table can hold a chat only as JSON.
        value = parse_json(value, where) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise UserError(f"{where}: expected a list of messages.")
    messages = [_message(message, f"{where}, message {number}") for number, message in enumerate(value, 1)]
    if sum(len(message["content"]) for message in messages) > MAX_ROW_CHARS:
        raise UserError(f"{where}: longer than the limit of {MAX_ROW_CHARS:,} characters.")
    return messages


def _message(value: Any, where: str) -> Message:
    fields = {plain(name): field for name, field in value.items()} if isinstance(value, dict) else {}
    if fields.get("tool_calls"):
        raise UserError(f"{where}: 'tool_calls' is not supported. Write the call in 'content'.")
    for speaker, content in (("role", "content"), ("from", "value")):
        if speaker in fields and content in fields:
            role = plain(_text(fields[speaker], where))
            if role not in ROLES:
                raise UserError(f"{where}: unknown role {listed([role])}. The roles are {listed(list(ROLES))}.")
            return Message(role=ROLES[role], content=_text(fields[content], where))
    raise UserError(f"{where}: expected an object with 'role' and 'content', or 'from' and 'value'.")
