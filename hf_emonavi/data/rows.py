"""Turn records of any accepted layout into rows: a chat, a text, or a text with a label."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from hf_emonavi.data.label_cells import LabelCells, check_plain_text
from hf_emonavi.data.layouts import OPTIONAL, Columns, listed, plain
from hf_emonavi.data.messages import (
    Message,
    as_message_list,
    is_reply,
    is_transcript,
    link_calls,
    read_content,
    read_messages,
    read_tools,
    refuse_media,
)
from hf_emonavi.data.omissions import BrokenRowError, Omissions
from hf_emonavi.data.records import MAX_DOCUMENT_CHARS, Record, as_json, as_text, check_length, is_blank, structure
from hf_emonavi.data.tools import as_calls, lift_tools, with_json_schema
from hf_emonavi.errors import UserError

SAMPLE_ROWS = 200
_REJECTING = {"verdict": (["false"], ["true"]), "weight": (["0", "0.0"], ["1", "1.0"])}
_PYTHON = re.compile(r"([\[{]+'.*[]}]|b'.*')", re.DOTALL)

Values = dict[str, tuple[Any, str]]
"""Each part of a row, and where it stands."""


class _Parts(TypedDict):
    messages: list[Message]
    text: str
    label: str


class Row(_Parts, total=False):
    """Either `messages` or `text` is filled, and `label` only with `text`. None is, if there is nothing to learn."""

    tools: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any]
    rejected: list[Message]  # The chat of `messages`, ending with a worse reply.
    pair: str  # A second text.
    labels: list[str]  # Any number of them, in place of `label`.
    classes: list[str]  # Those marked 0, in a file's first rows, so that a class that no text has is known.
    words: list[str]  # In place of `text`, with a tag for each.
    tags: list[str]
    skipped: str  # Why an empty row was left out, if not for an empty cell.


def kind_of_row(row: Row) -> str | None:
    """One of "preference", "tagged", "tokens", "chat", "labelled" and "text", unless the row is empty."""
    if "words" in row:
        return "tokens"
    if "rejected" in row or "labels" in row:
        return "preference" if "rejected" in row else "tagged"
    return "chat" if row["messages"] else "labelled" if row["label"] else "text" if row["text"] else None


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
                row = (_preference_row if "rejected" in values else _chat_row)(values, where, omissions)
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


def _preference_row(values: Values, where: str, omissions: Omissions) -> Row:
    """Each side is a reply to the prompt, or a whole chat. All that both sides open with is context."""
    shared = {part: values[part] for part in values.keys() - {"chosen", "rejected"}}
    row, worse = (_chat_row(shared | {"response": values[side]}, where, omissions) for side in ("chosen", "rejected"))
    chosen, rejected = row["messages"], worse["messages"]
    if not (chosen and rejected):
        return Row(messages=[], text="", label="")
    opening = list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False)))
    asked = [message for chat in (chosen, rejected) for message in chat[len(opening) :] if message["role"] == "user"]
    if asked or not opening:
        raise BrokenRowError("'chosen' and 'rejected' must answer the same prompt", (asked or chosen)[0]["content"])
    _make_context(itertools.chain.from_iterable(opening))
    row["rejected"] = rejected
    return row


def _chat_row(values: Values, where: str, omissions: Omissions) -> Row:
    tools = read_tools(*values["tools"]) if "tools" in values else []
    if "messages" in values:
        messages = read_messages(*values["messages"], omissions.say)
    elif tools and (calls := as_calls(*values["response"])) is not None:
        tools, messages = list(map(with_json_schema, tools)), _prompt(values, omissions)
        messages += [Message(role="assistant", content="", tool_calls=calls)] if messages and calls else []
    else:
        messages = _exchange(values, omissions)
    transcript = "messages" in values and is_transcript(values["messages"][0])
    if messages and "system" in values and (system := read_content(*values["system"])).strip():
        system = system.removeprefix("SYSTEM:").strip() if transcript else system
        if messages[0]["role"] != "system":
            messages.insert(0, Message(role="system", content=system))
        elif messages[0]["content"] != system:
            omissions.say("A chat has a system message of its own, so its system column is ignored", where)
    tools = lift_tools(messages, tools, transcript, where, omissions)
    if messages and is_reply(messages[0]):
        omissions.say("A reply that opens a chat has no prompt, so it is only context", where)
        messages[0]["weight"] = 0
    end = max((at + 1 for at, message in enumerate(messages) if is_reply(message)), default=0)
    if not end:
        omissions.say("A row with no prompt, or no reply to learn, is left out", where)
    elif end < len(messages):
        omissions.say("Messages after a chat's last reply carry no loss, and are left out", where)
    row = Row(messages=messages[:end], text="", label="")
    _check_replies([message["content"] for message in filter(is_reply, messages)], where, omissions)
    link_calls(row["messages"])
    if end and tools:
        row["tools"] = tools
    value, place = values.get("chat_template_kwargs", (None, where))
    if end and (settings := as_json(structure(value), place)):
        if not isinstance(settings, dict):
            raise UserError(f"{place}: expected an object.")
        row["chat_template_kwargs"] = settings
    check_length(len(json.dumps(row, ensure_ascii=False)), where)
    return row


def _prompt(values: Values, omissions: Omissions) -> list[Message]:
    """A text or a list of messages, after any history. Its replies are context."""
    value, place = values.get("prompt", ("", ""))
    listing = as_message_list(value)
    prompt = read_messages(listing, place, omissions.say)
    # The text of a finished chat, with a response of its own, is there to be judged or summed up.
    quoted = isinstance(value, str) and prompt and is_reply(prompt[-1]) and not as_message_list(values["response"][0])
    if listing is None or quoted or not is_blank(values.get("input", [None])[0]):
        texts = [read_content(*values[part]) for part in ("prompt", "input") if part in values]
        text = "\n\n".join(text for text in texts if text.strip())
        prompt = [Message(role="user", content=text)] if text else []
    if prompt and "history" in values and not is_blank(history := structure(values["history"][0])):
        place = values["history"][1]
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [
                {"role": role, "content": text}
                for pair in history
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        if as_message_list(history):
            prompt = read_messages(history, place, omissions.say) + prompt
        else:
            omissions.field("history", place)
    _make_context(prompt)
    return prompt


def _response(values: Values, omissions: Omissions) -> list[Message]:
    value, place = values["response"]
    if is_transcript(value) and ("prompt" not in values or value.startswith("\n\nHuman:")):
        return read_messages(value, place, omissions.say)
    if (listing := as_message_list(value)) is not None:
        return read_messages(listing, place, omissions.say)
    value = json.dumps(as_json(value, place), ensure_ascii=False) if isinstance(value, dict) else value
    return [Message(role="assistant", content=read_content(value, place))]


def _exchange(values: Values, omissions: Omissions) -> list[Message]:
    """A prompt and a response. The response may be the whole chat, and then repeats the prompt."""
    prompt, response, place = _prompt(values, omissions), _response(values, omissions), values["response"][1]
    asked, again = ([m["content"].strip() for m in chat if m["role"] == "user"] for chat in (prompt, response))
    goes_on = prompt and prompt[-1]["role"] != "user" and asked[:1] != again[:1]
    if response and response[0]["role"] != "assistant" and again and not (goes_on and response[0]["role"] == "user"):
        if not set(asked) <= set(again):
            omissions.say("A response is a whole chat with another prompt, so the prompt's column is ignored", place)
        last = max((at for at, message in enumerate(response) if message["role"] == "assistant"), default=0)
        start = max((at + 1 for at, message in enumerate(response[:last]) if message["role"] == "user"), default=0)
        system = [message for message in prompt[:1] if message["role"] == "system" != response[0]["role"]]
        prompt, response = system + response[:start], response[start:]
        _make_context(prompt)
    elif "prompt" not in values and any(map(is_reply, response)):
        raise UserError(f"{place} is not a whole chat, so the row needs a 'prompt'.")
    if response and "reasoning" in values and (reasoning := read_content(*values["reasoning"])).strip():
        response[0].setdefault("reasoning", reasoning)
    return prompt + response if prompt else []


def _make_context(messages: Iterable[Message]) -> None:
    for message in filter(is_reply, messages):
        message["weight"] = 0


def _check_replies(replies: list[str], where: str, omissions: Omissions) -> None:
    """Find what an export turned into text. A list in Python's notation may also be meant, so it is only shown."""
    for reply in filter(as_message_list, replies):
        raise BrokenRowError("a reply's content must be its text, not a message in JSON or Python", reply)
    for reply in itertools.islice(filter(_PYTHON.fullmatch, replies), 1):
        omissions.count("have a reply in Python's notation, which is trained as it is written", where, reply)


def _rejection(part: str, name: str, value: Any, where: str, omissions: Omissions) -> str:
    """A row's `weight` may be 0. In TRL's unpaired preferences, a false `label` marks a reply not to give."""
    bad, good = _REJECTING[part]
    verdict = plain(str(value))
    if verdict not in bad + good and not is_blank(value):
        omissions.field(name, where)
    return f"their {name!r} is {bad[0]}" if verdict in bad else ""
