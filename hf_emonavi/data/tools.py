"""Find schemas, calls and results that are written as text, so that the chat template can render each of them once."""

import contextlib
import itertools
import json
import re
from typing import Any

from hf_emonavi.data.messages import Call, Message, read_call, read_tools
from hf_emonavi.data.omissions import BrokenRowError, Omissions
from hf_emonavi.data.records import as_json, structure
from hf_emonavi.errors import UserError

Tools = list[dict[str, Any]]

MOST_SCHEMAS = 1_000
_CUT = "\ue000"  # Where a schema stood.
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def lift_tools(messages: list[Message], tools: Tools, transcript: bool, where: str, omissions: Omissions) -> Tools:
    """Take out of the messages what the template would add a second time, and return all the schemas.

    A chat that spells out its tools and has no `tools` column is whole as it is, and suits any template.
    """
    lifted = transcript
    if (tools or transcript) and messages and messages[0]["role"] in ("system", "developer"):
        rest, found = _cut_schemas(messages[0]["content"], tools, where)
        known = [tool["function"]["name"] for tool in tools]
        new = [tool for tool in found if tool["function"]["name"] not in known]
        if found and (transcript or new != found):
            omissions.say("The system prompt's schemas, and its notation for calls, are left to the template", where)
            messages[:1] = [Message(role=messages[0]["role"], content=rest)] if rest else []
            tools, lifted = tools + new, True
    if (bare := [result for message in messages for result in _without_tags(message)]) != messages:
        omissions.say("The <tool_response> tags of results are left to the template", where)
        messages[:], lifted = bare, lifted or bool(tools)
    for message in messages if lifted else ():
        if message["role"] == "assistant":
            _lift_calls(message, where)
    return tools


def as_calls(value: Any, where: str) -> list[Call] | None:
    """The calls, if a response is one or a list of them and nothing else."""
    items = [value] if isinstance(value := structure(value), dict) else value
    if isinstance(items, list) and all(isinstance(it, dict) and it.keys() == {"name", "arguments"} for it in items):
        return [read_call(item, where) for item in as_json(items, where)]
    return None


def with_json_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """xLAM lists the parameters with their Python types. Many templates show only those of a JSON schema."""
    given = tool["function"].get("parameters")
    if not isinstance(given, dict) or not all(isinstance(p, dict) and "type" in p for p in given.values()):
        return tool
    parameters = {
        "type": "object",
        "properties": {name: one | _json_type(str(one["type"])) for name, one in given.items()},
        "required": [name for name, p in given.items() if "default" not in p and "optional" not in str(p["type"])],
    }
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _json_type(python: str) -> dict[str, Any]:
    outer, _, inner = python[:100].partition("[")
    kind = _TYPES.get(re.split(r"\W", outer.lower())[0])
    items = _json_type(inner) if kind == "array" else {}
    return ({"type": kind} if kind else {}) | ({"items": items} if items else {})


def _inside(tag: str) -> str:
    return rf"<{tag}>((?:(?!</?{tag}>).)*)</{tag}>"


def _cut_schemas(text: str, given: Tools, where: str) -> tuple[str, Tools]:
    found: Tools = []

    def take(value: Any) -> bool:
        with contextlib.suppress(UserError):
            tools = read_tools(value if isinstance(value, list) else [value], where)
            if tools and all({"parameters", "description"} & tool["function"].keys() for tool in tools):
                found.extend(tools)
                return True
        return False

    text = re.sub(_inside("tools"), lambda block: _CUT if take(structure(block[1])) else block[0], text, flags=re.S)
    pieces, end = [], 0
    for start in itertools.islice(re.finditer(r'(\[\s*)?\{\s*"', text), MOST_SCHEMAS):
        with contextlib.suppress(ValueError, RecursionError):
            if start.start() >= end:
                value, stop = json.JSONDecoder().raw_decode(text, start.start())
                pieces.append(text[end : start.start()] + (_CUT if take(value) else text[start.start() : stop]))
                end = stop
    text = re.sub(rf"<tools>\s*{_CUT}[\s,{_CUT}]*</tools>|{_CUT},?", "", "".join(pieces) + text[end:])
    for block in re.findall(_inside("tools"), text, flags=re.S)[:MOST_SCHEMAS] if given else ():
        if all(tool["function"]["name"] in block for tool in given):  # They are there, but neither JSON nor Python.
            text, found = text.replace(f"<tools>{block}</tools>", ""), found + given
    # Hermes explains its tags by showing them empty, and then gives a pattern for a call.
    sentences = re.split(r"(?<=[.\n])", text)
    if (kept := [one for one in sentences if not re.search(r"<(tool\w+)> ?</\1>", one)]) != sentences:
        text = re.sub(_inside("tool_call"), "", "".join(kept), flags=re.S)
    return text.strip(), found


def _without_tags(message: Message) -> list[Message]:
    """One message for each result in tags."""
    pieces = re.split(_inside("tool_response"), message["content"], flags=re.S) if message["role"] == "tool" else []
    if len(pieces) < 3 or "".join(pieces[::2]).replace("\\n", "").strip():
        return [message]
    return [{**message, "content": result.strip()} for result in pieces[1::2]]


def _lift_calls(message: Message, where: str) -> None:
    thought, closed, answer = message["content"].rpartition("</think>")
    text, *pieces = re.split(r"<(?:tool_call|functioncall)>(?:\s|\\n)*(?=\{)", answer)
    for piece in pieces:
        call, _, after = piece.partition("</tool_call>")
        call = call.strip().removesuffix("\\n")
        # Glaive puts the arguments' JSON in single quotes, whatever apostrophes it holds.
        if call.endswith("}") and (
            quoted := re.match(r"""(\{"name": "[^"]*", "arguments": )'(.*)'\s*}$""", call, re.S)
        ):
            call = quoted[1] + quoted[2].replace("\\'", "'") + "}"
        try:
            message.setdefault("tool_calls", []).append(read_call(as_json(structure(call), where), where))
        except UserError:
            raise BrokenRowError("a tool call must be JSON with a 'name' and 'arguments'", call) from None
        text += after.removeprefix("\\n")
    if pieces:
        message["content"] = (thought + closed + text).strip()
