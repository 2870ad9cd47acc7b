"""Turn records of any accepted layout into rows: a chat, a text, or a text with a label."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from hf_emonavi.data.layouts import OPTIONAL, Columns, listed, plain
from hf_emonavi.data.messages import (
    Message,
    is_message_list,
    is_reply,
    link_calls,
    read_content,
    read_messages,
    read_tools,
)
from hf_emonavi.data.records import Note, Record, as_json, as_text, check_length, is_blank, structure
from hf_emonavi.errors import UserError

MAX_NOTES = 50
_REJECTING = {"verdict": ("label", ["false"], ["true"]), "weight": ("weight", ["0", "0.0"], ["1", "1.0"])}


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
    words: list[str]  # In place of `text`, with a tag for each.
    tags: list[str]


def kind_of_row(row: Row) -> str | None:
    """One of "preference", "tagged", "tokens", "chat", "labelled" and "text", unless the row is empty."""
    if "words" in row:
        return "tokens"
    if "rejected" in row or "labels" in row:
        return "preference" if "rejected" in row else "tagged"
    return "chat" if row["messages"] else "labelled" if row["label"] else "text" if row["text"] else None


class Omissions:
    """Names each kind of thing that is in the data and is not trained, once, with the first place where it stands."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._said: set[str] = set()

    def say(self, sentence: str, where: str) -> None:
        if sentence not in self._said and len(self._said) <= MAX_NOTES:
            self._said.add(sentence)
            self._note(f"{sentence} (first at {where})." if len(self._said) <= MAX_NOTES else "More is ignored.")

    def field(self, name: str, where: str) -> None:
        self.say(f"The field {listed([name])} is ignored", where)


def to_rows(
    records: Iterable[Record], columns: Columns, source: str, omissions: Omissions
) -> Iterator[tuple[str, Row, dict[str, Any]]]:
    """Yield one row per record, between the record's place and its fields. The first record decides the layout."""
    names: set[str] = set()
    first: dict[str, str] = {}
    layout: dict[str, str] = {}
    for where, fields in records:
        if fields.keys() != names or not layout:  # In JSON, a row may leave out an optional field.
            names, layout = set(fields), _layout(fields, columns, first, where)
        first = first or layout
        for name, value in fields.items():
            if name not in layout.values() and not is_blank(value):
                omissions.field(name, where)
        values = {part: (fields[name], f"{where}, field {name!r}") for part, name in layout.items()}
        if "words" in layout:
            yield where, _token_row(values, where), fields
        else:
            chat = _preference_row if "rejected" in layout else _chat_row
            yield where, _text_row(values) if "text" in layout else chat(values, where, omissions), fields
    if not first:
        raise UserError(f"{source} has no rows.")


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


def _text_row(values: dict[str, tuple[Any, str]]) -> Row:
    labels = _label_list(*values["label"]) if "label" in values else None
    cells = {part: as_text(*value) for part, value in values.items() if part != "label" or labels is None}
    if not all(cell.strip() for cell in cells.values()):
        return Row(messages=[], text="", label="")
    row = Row(messages=[], text=cells["text"], label=cells.get("label", "").strip())
    if "pair" in cells:
        row["pair"] = cells["pair"]
    if labels is not None:
        row["labels"] = labels
    return row


def _label_list(value: Any, where: str) -> list[str] | None:
    value = structure(value)
    if not isinstance(value, list):
        return None
    return [label for item in value if (label := as_text(item, where).strip())]


def _token_row(values: dict[str, tuple[Any, str]], where: str) -> Row:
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


def _preference_row(values: dict[str, tuple[Any, str]], where: str, omissions: Omissions) -> Row:
    """Each side is a reply to the prompt, or a whole chat. All that both sides open with is context."""
    sides = []
    for side in ("chosen", "rejected"):
        reply, shared = values[side], {part: values[part] for part in values.keys() - {"chosen", "rejected"}}
        if is_message_list(reply[0]) and reply[0] and read_messages(*reply, omissions.field)[0]["role"] != "assistant":
            sides.append(_chat_row(shared | {"messages": reply}, where, omissions))
        elif "prompt" in values:
            sides.append(_chat_row(shared | {"response": reply}, where, omissions))
        else:
            raise UserError(f"{where}: {side!r} is not a whole chat, so the row needs a 'prompt'.")
    row, chosen, rejected = sides[0], sides[0]["messages"], sides[1]["messages"]
    if not (chosen and rejected):
        return Row(messages=[], text="", label="")
    opening = list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False)))
    if not opening or any(message["role"] == "user" for chat in (chosen, rejected) for message in chat[len(opening) :]):
        raise UserError(f"{where}: 'chosen' and 'rejected' must answer the same prompt.")
    for message in filter(is_reply, itertools.chain.from_iterable(opening)):
        message["weight"] = 0
    row["rejected"] = rejected
    return row


def _chat_row(values: dict[str, tuple[Any, str]], where: str, omissions: Omissions) -> Row:
    if "messages" in values:
        messages = read_messages(*values["messages"], omissions.say)
    else:
        messages = _exchange(values, omissions)
    if messages and "system" in values and (system := read_content(*values["system"])).strip():
        if messages[0]["role"] != "system":
            messages.insert(0, Message(role="system", content=system))
        elif messages[0]["content"] != system:
            omissions.say("A chat has a system message of its own, so its system column is ignored", where)
    if any(_is_rejected(part, values[part][0], where, omissions) for part in _REJECTING if part in values):
        return Row(messages=[], text="", label="")
    if messages and is_reply(messages[0]):
        omissions.say("A reply that opens a chat has no prompt, so it is only context", where)
        messages[0]["weight"] = 0
    end = max((at + 1 for at, message in enumerate(messages) if is_reply(message)), default=0)
    if not end:
        omissions.say("A row with no prompt, or no reply to learn, is left out", where)
    elif end < len(messages):
        omissions.say("Messages after a chat's last reply carry no loss, and are left out", where)
    row = Row(messages=messages[:end], text="", label="")
    link_calls(row["messages"])
    if end and "tools" in values and (tools := read_tools(*values["tools"])):
        row["tools"] = tools
    if end and "chat_template_kwargs" in values and (settings := as_json(*values["chat_template_kwargs"])):
        if not isinstance(settings, dict):
            raise UserError(f"{values['chat_template_kwargs'][1]}: expected an object.")
        row["chat_template_kwargs"] = settings
    check_length(len(json.dumps(row, ensure_ascii=False)), where)
    return row


def _exchange(values: dict[str, tuple[Any, str]], omissions: Omissions) -> list[Message]:
    """A prompt and a response, each a text or a list of messages. The replies in a prompt are context."""
    if is_message_list(values["prompt"][0]) and "input" not in values:
        prompt = read_messages(*values["prompt"], omissions.say)
        for message in filter(is_reply, prompt):
            message["weight"] = 0
    else:
        texts = [read_content(*values[part]) for part in ("prompt", "input") if part in values]
        text = "\n\n".join(text for text in texts if text.strip())
        prompt = [Message(role="user", content=text)] if text else []
    if is_message_list(values["response"][0]):
        response = read_messages(*values["response"], omissions.say)
    else:
        value, place = values["response"]
        value = json.dumps(as_json(value, place), ensure_ascii=False) if isinstance(value, dict) else value
        response = [Message(role="assistant", content=read_content(value, place))]
    if response and "reasoning" in values and (reasoning := read_content(*values["reasoning"])).strip():
        response[0].setdefault("reasoning", reasoning)
    return prompt + response if prompt else []


def _is_rejected(part: str, value: Any, where: str, omissions: Omissions) -> bool:
    """A row's `weight` may be 0. In TRL's unpaired preferences, a false `label` marks a reply not to give."""
    name, bad, good = _REJECTING[part]
    verdict = plain(str(value))
    if verdict in bad:
        omissions.say(f"Rows whose {name!r} is {bad[0]} are left out", where)
    elif verdict not in good and not is_blank(value):
        omissions.field(name, where)
    return verdict in bad
