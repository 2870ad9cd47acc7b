"""Turn records of any accepted layout into rows: a chat, or a text."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from hf_emonavi.data.errors import UserError
from hf_emonavi.data.files import MAX_ROW_CHARS, Record, parse_json

logger = logging.getLogger(__name__)

PROMPT_NAMES = ("prompt", "question", "instruction", "input")
RESPONSE_NAMES = ("response", "completion", "answer", "output")
ROLES = ("system", "developer", "user", "assistant", "tool")


class Message(TypedDict):
    role: str
    content: str


class Row(TypedDict):
    """One of the two fields is filled; neither is, if the record has nothing to learn from."""

    messages: list[Message]
    text: str


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are recognised by their usual names."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None

    def layout(self, names: Sequence[str], where: str) -> dict[str, str]:
        """Map each part of a row (`messages`; `prompt` and `response`; or `text`) to one of `names`."""
        found = f"Its columns are {_listed(names)}."

        def pick(part: str, chosen: str | None, usual: Sequence[str]) -> str | None:
            if chosen in names:
                return chosen
            wanted = usual if chosen is None else [_plain(chosen)]
            matches = [name for name in names if _plain(name) in wanted and name not in (self.prompt, self.response)]
            if chosen is not None and not matches:
                raise UserError(f"{where}: no column {chosen!r} (--{part}_column). {found}")
            if len(matches) > 1:
                raise UserError(f"{where}: {_listed(matches)} could each be the {part}. Name one with --{part}_column.")
            return matches[0] if matches else None

        if self.text is None:
            named = self.prompt is not None or self.response is not None
            if not named and (messages := next((name for name in names if _plain(name) == "messages"), None)):
                return {"messages": messages}
            prompt = pick("prompt", self.prompt, PROMPT_NAMES)
            response = pick("response", self.response, RESPONSE_NAMES)
            if prompt and response:
                return {"prompt": prompt, "response": response}
            if prompt or response:
                missing = "response" if prompt else "prompt"
                raise UserError(
                    f"{where}: no {missing} column to go with {prompt or response!r}. {found} "
                    f"Name it with --{missing}_column, or train on plain text with --text_column."
                )
        if text := pick("text", self.text, ["text"]):
            return {"text": text}
        raise UserError(
            f"{where}: no known layout. {found} Expected 'messages', 'prompt' and 'response', or 'text'; "
            "name other columns with --prompt_column and --response_column, or --text_column."
        )

    def accepts(self, names: Sequence[str]) -> bool:
        """Whether these column names give a layout."""
        try:
            self.layout(names, "")
        except UserError:
            return False
        return True


def to_rows(records: Iterable[Record], columns: Columns, source: str) -> Iterator[Row]:
    """Yield one row per record. The first record decides the layout."""
    layout: dict[str, str] = {}
    for where, fields in records:
        if not layout:
            layout = columns.layout(list(fields), where)
            if unused := [name for name in fields if name not in layout.values()]:
                logger.info("%s: reading %s; not %s.", source, _listed(list(layout.values())), _listed(unused))
        values = {}
        for part, name in layout.items():
            if name not in fields:
                raise UserError(f"{where}: no field {name!r}, which the first row has. It has {_listed(list(fields))}.")
            values[part] = fields[name], f"{where}, field {name!r}"
        if "text" in values:
            text = _text(*values["text"])
            yield Row(messages=[], text=text if text.strip() else "")
        elif "messages" in values:
            yield _chat_row(_messages(*values["messages"]))
        else:
            prompt = Message(role="user", content=_text(*values["prompt"]))
            response = Message(role="assistant", content=_text(*values["response"]))
            yield _chat_row([prompt, response] if prompt["content"].strip() else [])
    if not layout:
        raise UserError(f"{source} has no rows.")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _listed(names: Sequence[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:40] + "…") for name in names[:20]]
    return ", ".join(shown) + (", …" if len(names) > 20 else "") or "none"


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
    messages = []
    for number, message in enumerate(value, 1):
        place = f"{where}, message {number}"
        if not isinstance(message, dict) or "role" not in message:
            raise UserError(f"{place}: expected an object with 'role' and 'content'.")
        if message.get("tool_calls"):
            raise UserError(f"{place}: 'tool_calls' is not supported. Write the call in 'content'.")
        if "content" not in message:
            raise UserError(f"{place}: no 'content'.")
        role = _plain(_text(message["role"], place))
        if role not in ROLES:
            raise UserError(f"{place}: unknown role {_listed([role])}. The roles are {_listed(ROLES)}.")
        messages.append(Message(role=role, content=_text(message["content"], place)))
    return messages


def _chat_row(messages: list[Message]) -> Row:
    """Keep a chat up to its last reply that is not blank: nothing after it carries a loss."""
    replies = [at for at, message in enumerate(messages) if is_reply(message)]
    return Row(messages=messages[: replies[-1] + 1] if replies else [], text="")


def is_reply(message: Message) -> bool:
    """Whether the model is to learn this message."""
    return message["role"] == "assistant" and bool(message["content"].strip())
