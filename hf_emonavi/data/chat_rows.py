"""Make a row of a chat, of a prompt with its response, or of a pair of replies."""

import itertools
import json
import re
from collections.abc import Iterable

from hf_emonavi.data.messages import (
    Message,
    as_message_list,
    is_reply,
    is_transcript,
    link_calls,
    read_content,
    read_messages,
    read_tools,
)
from hf_emonavi.data.omissions import BrokenRowError, Omissions
from hf_emonavi.data.records import as_json, check_length, is_blank, structure
from hf_emonavi.data.rows import Row, Values
from hf_emonavi.data.tools import as_calls, lift_tools, with_json_schema
from hf_emonavi.errors import UserError

_PYTHON = re.compile(r"([\[{]+'.*[]}]|b'.*')", re.DOTALL)


def preference_row(values: Values, where: str, omissions: Omissions) -> Row:
    """Each side is a reply to the prompt, or a whole chat. All that both sides open with is context."""
    shared = {part: values[part] for part in values.keys() - {"chosen", "rejected"}}
    row, worse = (chat_row(shared | {"response": values[side]}, where, omissions) for side in ("chosen", "rejected"))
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


def chat_row(values: Values, where: str, omissions: Omissions) -> Row:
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
