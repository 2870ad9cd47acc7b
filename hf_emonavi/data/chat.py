"""Render each reply of a chat after the very prompt that inference would give it, and check that no text is lost.

Nothing here knows any model. A prompt is what the template makes of the messages before a reply, and the reply is what
the template adds to that, so no `{% generation %}` markers are needed.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.layouts import listed
from hf_emonavi.data.messages import Call, Message, is_reply
from hf_emonavi.data.rows import Row
from hf_emonavi.data.template import MARK, THINKING_ON, WITH_TOOLS, Dialect, Template, split_reasoning
from hf_emonavi.errors import UserError

_EMPTY_THOUGHT = re.compile(r"^\s*(<think>\s*)?</think>\s*")


class Turn(NamedTuple):
    prompt: str
    reply: str  # With the marker that ends it.


class ChatFormat:
    """With `last_turn_only`, the replies before a chat's last user message are context."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, last_turn_only: bool = False) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer)
        self._last_turn_only = last_turn_only
        self._check_shape = functools.lru_cache(maxsize=1024)(self._check_stand_in)

    def turns(self, row: Row) -> list[Turn]:
        """One for each reply that is trained. Refuses a chat of which the template would lose anything."""
        calls = any("tool_calls" in message for message in row["messages"])
        forms = itertools.product([False, True] if calls else [False], repeat=3)
        refusals = []
        for short_ids, text_arguments, empty_content in forms:
            dialect = Dialect(self.template.takes_parts, empty_content, text_arguments, short_ids)
            try:
                turns = self._turns(row, dialect)
                self._check_shape(json.dumps(_stand_in(row)), dialect)
                return turns
            except UserError as refusal:
                refusals.append(refusal)
        telling = next((refusal for refusal in refusals if "loses" in str(refusal)), refusals[0])
        if "loses the tool" in str(telling):
            raise UserError(
                f"{telling}: it has no place for tools. Give one that has with --chat_template, such as {WITH_TOOLS} "
                "for a model that uses <|im_start|>."
            )
        raise UserError(f"{telling}. Change the row, or give another template with --chat_template.")

    def stop_token_ids(self) -> list[int]:
        """The token that ends a reply, and that which ends a tool call if it is another."""
        ask, call = Message(role="user", content="a"), Call(id="call00000", name="f", arguments={"a": "b"})
        rows = [Row(messages=[ask, Message(role="assistant", content="b")], text="", label="")]
        rows.append(rows[0] | {"messages": [ask, Message(role="assistant", content="", tool_calls=[call])]})
        ids: list[int] = []
        for row in rows:
            try:
                ids.append(self.tokenizer(self.turns(row)[0].reply, add_special_tokens=False)["input_ids"][-1])
            except UserError:
                if not ids:
                    raise
        return list(dict.fromkeys(ids))

    def _check_stand_in(self, row: str, dialect: Dialect) -> None:
        """A lost "yes" may stand elsewhere in the text by chance, but a unique word in its place does not."""
        self._turns(json.loads(row), dialect)

    def _turns(self, row: Row, dialect: Dialect) -> list[Turn]:
        messages, tools = row["messages"], row.get("tools", [])
        settings = (
            (THINKING_ON if has_reasoning(row) else {}) | row.get("chat_template_kwargs", {}) | {"tools": tools or None}
        )
        spelt = self.template.spell(messages, dialect)
        replies = [at for at, message in enumerate(messages) if is_reply(message)]
        if self._last_turn_only:
            asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
            replies = [at for at in replies if at > asked]
        turns: list[Turn] = []
        for before, at in itertools.pairwise([-1, *replies]):
            prompt = self.template.apply(spelt[:at], settings, prompt=True)
            reply = self._close(self._continuation(spelt[: at + 1], settings, prompt, messages[at]), messages[at])
            for tool in [] if turns else tools:
                _require(tool["function"]["name"], prompt, f"the tool {listed([tool['function']['name']])}")
            for number in range(before + 1, at):
                _require_message(messages[number], number, prompt, dialect, trained=False)
            _require_message(messages[at], at, reply, dialect, trained=True)
            turns.append(Turn(prompt, reply))
        return turns

    def _continuation(
        self, spelt: Sequence[Mapping[str, Any]], settings: Mapping[str, Any], prompt: str, message: Message
    ) -> str:
        """What the model is to write after `prompt`, for the last of the messages."""
        whole = self.template.apply(spelt, settings)
        opening, reply = ("", whole[len(prompt) :]) if whole.startswith(prompt) else self._diverge(spelt, settings)
        reasoning = split_reasoning(message)[0]
        opened = prompt.rstrip().endswith("<think>")  # The reply must then close the block, and not open it again.
        if opened:
            reply = re.sub(r"^\s*<think>\n?", "", reply)
        elif "</think>" in opening:
            reply = _EMPTY_THOUGHT.sub("", reply)
        # Some templates cut the reasoning from every reply, as they are meant for history only.
        thought, closed, _ = reply.partition("</think>")
        cut = reasoning and not self.template.takes_reasoning_field and not (closed and _holds(thought, reasoning))
        if cut or (opened and not closed):
            answer = _EMPTY_THOUGHT.sub("", reply).lstrip()
            reply = ("" if opened else "<think>\n") + f"{reasoning.strip()}\n</think>\n\n{answer}"
        return reply

    def _diverge(self, spelt: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> tuple[str, str]:
        """For a prompt that is not the start of the whole chat: what only the prompt ends in, and the reply.

        The history may differ anywhere, so the two are compared from a mark at the end of the message before.
        """
        *earlier, last, reply = spelt
        content = last.get("content", "")
        marked = {**last, "content": content + MARK if isinstance(content, str) else [*content, _text_part(MARK)]}
        _, found, prompt = self.template.apply([*earlier, marked], settings, prompt=True).rpartition(MARK)
        _, found_too, whole = self.template.apply([*earlier, marked, reply], settings).rpartition(MARK)
        if not (found and found_too):
            raise UserError(f"the chat template loses message {len(spelt) - 1} ({last['role']})")
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        if shared != prompt:
            shared = re.sub(r"<[^<>\s]*$", "", shared)  # Two markers may begin alike.
        return prompt[len(shared) :], whole[len(shared) :]

    def _close(self, reply: str, message: Message) -> str:
        """End the reply with the marker at which generation is to stop."""
        closing, trailer = self.template.ending
        reply = reply.removesuffix(trailer).rstrip()
        if closing and reply.endswith(self.template.markers):
            return reply
        return reply + (closing or self.template.next_turn_marker("tool_calls" in message))


def has_reasoning(row: Row) -> bool:
    return any(split_reasoning(message)[0] for message in row["messages"])


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _stand_in(row: Row) -> Row:
    """A chat of the same shape, in which each text is a word of its own."""
    words = (f"zq{number}qz" for number in itertools.count())

    def replace(message: Message) -> Message:
        reasoning, answer = split_reasoning(message)
        new: Message = {**message, "content": next(words) if answer.strip() else ""}
        if reasoning:
            new["reasoning"] = next(words)
        if "tool_calls" in message:
            new["tool_calls"] = [
                Call(id=f"call{at:05}", name=next(words), arguments={next(words): next(words)})
                for at, _ in enumerate(message["tool_calls"])
            ]
        return new

    messages = list(map(replace, row["messages"]))
    waiting: list[Call] = []
    for message in messages:
        waiting = list(message.get("tool_calls", waiting))
        if message["role"] == "tool":
            call = waiting.pop(0) if waiting else Call(id="call00000", name="f", arguments={})
            message["tool_call_id"], message["name"] = call["id"], call["name"]
    stand_in: Row = {**row, "messages": messages}
    if "tools" in row:
        schema = {"name": next(words), "description": "d", "parameters": {"type": "object", "properties": {}}}
        stand_in["tools"] = [{"type": "function", "function": schema}]
    return stand_in


def _require_message(message: Message, at: int, text: str, dialect: Dialect, trained: bool) -> None:
    """Templates leave the reasoning, and what is said beside a call, out of history on purpose."""
    name = f"message {at + 1} ({message['role']})"
    reasoning, answer = split_reasoning(message)
    if trained:
        _require(reasoning, text, f"the reasoning of {name}")
    if message["role"] == "system":  # SmolLM3 takes these as switches.
        answer = max(re.split(r"/(?:no_)?think|/system_override", answer), key=len)
    if trained or "tool_calls" not in message:
        _require(answer, text, f"the text of {name}")
    for call in message.get("tool_calls", []):
        what = f"the call of {listed([call['name']])} in {name}"
        arguments = call["arguments"]
        if arguments and not dialect.text_arguments and repr(arguments) in text:  # It printed Python, not JSON.
            raise UserError(f"the chat template loses {what}")
        if dialect.text_arguments and json.dumps(arguments, ensure_ascii=False) not in text:
            raise UserError(f"the chat template loses {what}")
        for word in (call["name"], *_strings(arguments)):
            _require(word, text, what)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in itertools.chain(*value.items()) if isinstance(value, dict) else value:
            yield from _strings(item)


def _require(wanted: str, text: str, what: str) -> None:
    if not _holds(text, wanted):
        raise UserError(f"the chat template loses {what}")


def _holds(text: str, wanted: str) -> bool:
    """A template may change the spacing, and quote the text as JSON or Python."""
    if wanted.strip() in text:
        return True
    forms = (wanted, json.dumps(wanted, ensure_ascii=False)[1:-1], json.dumps(wanted)[1:-1], repr(wanted)[1:-1])
    squeezed = re.sub(r"[\s\\]", "", text)
    return any(re.sub(r"[\s\\]", "", form) in squeezed for form in forms)
