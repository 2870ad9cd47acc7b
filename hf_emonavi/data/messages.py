"""Read the messages of a chat, in OpenAI's or ShareGPT's form, and the tools that it may call."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, TypedDict

from hf_emonavi.data.layouts import listed, plain
from hf_emonavi.data.records import as_json, as_text, is_blank, parse_json, structure
from hf_emonavi.errors import UserError

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
ROLES |= {"function": "tool", "observation": "tool", "ipython": "tool", "function_call": "assistant"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# What opens a turn in a transcript: in HH-RLHF's style, and in Glaive's.
_SPEAKERS = (r"(?:^\s*|\n\n)(Human|Assistant):", r"(?<!\S)(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE):")
MAX_MESSAGES = 1_000  # Each reply is rendered with all that precedes it.

Ignore = Callable[[str, str], None]
"""Takes a sentence about a field that is not used, and where that stands."""


class Call(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any]


class _Turn(TypedDict):
    role: str
    content: str


class Message(_Turn, total=False):
    """The further keys are there only if they hold something."""

    reasoning: str
    tool_calls: list[Call]
    tool_call_id: str  # With `name`, the call that a result answers.
    name: str
    weight: int  # 0, for a reply that is only context.


def is_reply(message: Message) -> bool:
    """Whether the model is to learn this message."""
    says_something = message["content"].strip() or "tool_calls" in message or "reasoning" in message
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def read_messages(value: Any, where: str, ignore: Ignore) -> list[Message]:
    if is_transcript(value):
        value = _transcript(value)
    elif isinstance(value := structure(value), str):  # A table can hold a chat only as text.
        value = parse_json(value, where) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise UserError(f"{where}: expected a list of messages.")
    if len(value) > MAX_MESSAGES:
        raise UserError(f"{where}: more than the limit of {MAX_MESSAGES:,} messages.")
    return [_message(message, f"{where}, message {number}", ignore) for number, message in enumerate(value, 1)]


def is_message_list(value: Any) -> bool:
    """Whether a prompt or a completion is a list of messages, as in TRL's data, and not one text."""
    return isinstance(value, list) and all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in value)


def as_message_list(value: Any) -> list[Any] | None:
    """The messages, if a prompt or a response is one or several, or in a table the text of them."""
    if is_message_list(value):
        return list(value)
    items = [value] if isinstance(value := structure(value), dict) else value
    if not isinstance(items, list) or not items:
        return None
    for item in map(structure, items):  # An answer in JSON may well have a 'role' or a 'from'.
        speaker = item.get("role", item.get("from")) if isinstance(item, dict) else None
        if plain(str(speaker)) not in ROLES or not {"content", "value", "tool_calls"} & item.keys():
            return None
    return items


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*(Human|USER|SYSTEM):", value))


def refuse_media(name: str, where: str) -> None:
    if plain(name) in MEDIA:
        raise UserError(
            f"{where}: only text can be trained, not {name!r}. To train on the text alone, remove {name!r}."
        )


def read_content(value: Any, where: str, thoughts: list[str] | None = None) -> str:
    """Text, or a list of OpenAI's text parts. Parts of reasoning are added to `thoughts`, where there can be any."""
    if isinstance(value, str) and isinstance(parts := structure(value), list):  # A table holds the parts as text.
        typed = all(isinstance(part, dict) and len(part) <= 2 and "type" in part for part in parts)
        value = parts if typed and any(part["type"] == "text" and "text" in part for part in parts) else value
    if not isinstance(value, list):
        return as_text(value, where)
    texts = []
    for part in value:
        if not isinstance(part, dict):
            raise UserError(f'{where}: expected text, or a list of parts such as {{"type": "text", "text": "..."}}.')
        kind = as_text(part.get("type", "text"), where)
        if kind in ("text", "input_text", "output_text") and "text" in part:
            texts.append(as_text(part["text"], where))
        elif kind in REASONING_FIELDS and thoughts is not None:
            thoughts.append(read_content(part.get(kind) or part.get("text"), where))
        else:
            raise UserError(f"{where}: a part of type {listed([kind])} has no text, and only text can be trained.")
    return "".join(texts)


def read_tools(value: Any, where: str) -> list[dict[str, Any]]:
    """The schemas, each wrapped as `{"type": "function", "function": ...}`."""
    tools = as_json(structure(value), where) or []
    if not isinstance(tools, list):
        raise UserError(f"{where}: expected a list of tools.")
    wrapped = []
    for number, tool in enumerate(tools, 1):
        tool = as_json(tool, where) if isinstance(tool, str) else tool
        schema = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(schema, dict) or not isinstance(schema.get("name"), str):
            raise UserError(f"{where}, tool {number}: expected a function's schema, with a 'name'.")
        wrapped.append({"type": "function", "function": schema} if schema is tool else tool)
    return wrapped


def link_calls(messages: list[Message]) -> None:
    """Give each call an id, and each result the id and name of its call: templates ask for one or the other.

    Results are put in the order of their calls, which is all that a template without ids shows of their pairing.
    """
    count = 0
    for at, message in enumerate(messages):
        calls = message.get("tool_calls", [])
        for call in calls:
            call["id"], count = call["id"] or f"call{count:05}", count + 1
        waiting, answered = dict(enumerate(calls)), {}
        for result in itertools.takewhile(
            lambda later: later["role"] == "tool", messages[at + 1 : at + 1 + len(calls)]
        ):
            by_id = [number for number, call in waiting.items() if call["id"] == result.get("tool_call_id")]
            by_name = [number for number, call in waiting.items() if call["name"] == result.get("name")]
            number = (by_id or by_name or list(waiting))[0]
            answered[number], call = result, waiting.pop(number)
            result.setdefault("tool_call_id", call["id"])
            result.setdefault("name", call["name"])
        messages[at + 1 : at + 1 + len(answered)] = [answered[number] for number in sorted(answered)]


def _transcript(text: str) -> list[dict[str, str]]:
    """A chat that is written as one text. A speaker who goes on is still in the same turn."""
    pieces = re.split(_SPEAKERS[not text.lstrip().startswith("Human")], text)
    turns: list[dict[str, str]] = []
    for speaker, said in zip(pieces[1::2], pieces[2::2], strict=True):
        role, said = plain(speaker).split()[0], said.strip().removesuffix("<|endoftext|>").rstrip()
        if turns and turns[-1]["role"] == role != "function":
            said = f"{turns.pop()['content']}\n\n{said}".strip()
        turns.append({"role": role, "content": said})
    return turns


def _message(value: Any, where: str, ignore: Ignore) -> Message:
    if isinstance(value, str) and value.lstrip().startswith("{"):  # `datasets` stores unlike messages as JSON.
        value = parse_json(value, where)
    fields = {plain(name): field for name, field in value.items()} if isinstance(value, dict) else {}
    speaker, body = ("role", "content") if "role" in fields else ("from", "value")
    if speaker not in fields or not {body, "tool_calls", "function_call", *REASONING_FIELDS} & fields.keys():
        if fields.get(speaker) and len(fields) == 1:  # Arrow's missing values have been dropped.
            fields[body] = ""
        else:
            raise UserError(f"{where}: expected an object with 'role' and 'content', or 'from' and 'value'.")
    spoken = plain(as_text(fields.pop(speaker), where))
    if spoken not in ROLES:
        raise UserError(f"{where}: unknown role {listed([spoken])}. The roles are {listed(list(ROLES))}.")
    if spoken == "function_call":
        fields["function_call"] = fields.pop(body, None)
    content = fields.pop(body, None)
    if ROLES[spoken] == "assistant":
        message = _reply(content, fields, where)
    elif ROLES[spoken] == "tool":
        message = _result(content, fields, where)
    else:
        message = Message(role=ROLES[spoken], content=read_content(content, where))
    for name, field in fields.items():
        if not is_blank(field):
            refuse_media(name, where)
            ignore(f"The field {listed([name])} of {message['role']} messages is ignored", where)
    return message


def _reply(content: Any, fields: dict[str, Any], where: str) -> Message:
    thoughts: list[str] = []
    message = Message(role="assistant", content=read_content(content, where, thoughts))
    thoughts += [read_content(fields.pop(name, None), where) for name in REASONING_FIELDS]
    if reasoning := "\n\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip())):
        message["reasoning"] = reasoning
    for name in ("tool_calls", "function_call"):
        calls = as_json(fields.pop(name, None), f"{where}, {name!r}") or []
        for call in calls if isinstance(calls, list) else [calls]:
            message.setdefault("tool_calls", []).append(read_call(call, f"{where}, {name!r}"))
    for name in ("weight", "train", "training"):
        weight = plain(as_text(fields.pop(name, None), f"{where}, {name!r}"))
        if weight in ("0", "0.0", "false"):
            message["weight"] = 0
        elif weight not in ("", "1", "1.0", "true"):
            raise UserError(f"{where}: {name!r} must be 0 or 1; got {listed([weight])}.")
    return message


def read_call(call: Any, where: str) -> Call:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"{where}: expected a call with a 'name' and 'arguments'.")
    given = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None)
    arguments = as_json(given, f"{where}, the arguments of {listed([function['name']])}")
    if not isinstance(arguments, dict | None):
        raise UserError(f"{where}: the arguments of {listed([function['name']])} must be a JSON object.")
    return Call(id=as_text(call.get("id"), where), name=function["name"], arguments=arguments or {})


def _result(content: Any, fields: dict[str, Any], where: str) -> Message:
    parts = isinstance(content, list) and content and all(isinstance(p, dict) and "text" in p for p in content)
    if isinstance(content, dict | list) and not (parts and all(part.keys() <= {"type", "text"} for part in content)):
        content = json.dumps(as_json(content, where), ensure_ascii=False)
    message = Message(role="tool", content=(read_content if isinstance(content, list) else as_text)(content, where))
    if call_id := as_text(fields.pop("tool_call_id", None), where):
        message["tool_call_id"] = call_id
    if name := as_text(fields.pop("name", None), where):
        message["name"] = name
    return message
