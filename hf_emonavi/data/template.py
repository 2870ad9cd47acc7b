"""Call a tokenizer's chat template, in the form that it expects, and learn its habits from small trial chats."""

import functools
import importlib.util
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.messages import REASONING_FIELDS, Call, Message
from hf_emonavi.errors import UserError

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
)
WITH_TOOLS = "Qwen/Qwen2.5-0.5B-Instruct"  # Its template has a place for tools, and the markers of ChatML.
MARK = "\ue000mark\ue001"
THINKING_ON = {"enable_thinking": True, "thinking": True}
# Where the prompt opened the block, a reply has only its end, on a line of its own.
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*(.*)|(.*?)\n</think>\n\s*(.*)", re.DOTALL)
_ASK = Message(role="user", content="a")


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give a tokenizer with no chat template the plain one: a prompt, a line break, the reply, EOS."""
    if not tokenizer.chat_template:
        adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE


def read_template(flag: str) -> Any:
    """What --chat_template names: a Jinja file, one of TRL's, a model whose template to take, or the text itself."""
    if "{{" in flag or "{%" in flag:
        return flag
    path, trl = Path(flag).expanduser(), importlib.util.find_spec("trl")
    if not path.exists() and trl and trl.origin and re.fullmatch(r"\w+", flag):
        path = Path(trl.origin).with_name("chat_templates") / f"{flag}.jinja"
    if not path.exists() and not re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.jinja)", flag):
        raise UserError(
            f"--chat_template {flag}: no such file. Give a Jinja file, a model such as {WITH_TOOLS}, or the name of "
            f"one of TRL's templates{'' if trl else ' once trl is installed'}."
        )
    try:
        if path.is_file():
            return path.read_text(encoding="utf-8-sig")
        from transformers import AutoTokenizer

        template = AutoTokenizer.from_pretrained(str(path) if path.is_dir() else flag).chat_template
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read --chat_template {flag} as a Jinja file or as a model: {error}") from None
    if not template:
        raise UserError(f"--chat_template {flag}: this model has no chat template.")
    return template


def split_reasoning(message: Message) -> tuple[str, str]:
    """A reply's reasoning, whether in a field or in a think block, and its answer."""
    in_content = message["role"] == "assistant" and "reasoning" not in message and "</think>" in message["content"]
    block = _THINK_BLOCK.match(message["content"]) if in_content else None
    if block is None:
        return message.get("reasoning", ""), message["content"]
    reasoning, answer = (part for part in block.groups() if part is not None)
    return reasoning.strip(), answer


@dataclass(frozen=True)
class Dialect:
    """Templates differ in the form in which they take the same chat."""

    parts: bool = False  # Content is a list of parts, as for text-and-image models.
    empty_content: bool = False  # A reply that only calls tools has an empty content, instead of none.
    text_arguments: bool = False  # A call's arguments are JSON text, not an object.
    short_ids: bool = False  # A call's id has nine letters and digits, as Mistral demands.


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        # Some tokenizers do not flag their turn markers as special.
        markers = {token.content for token in added if token.special or re.fullmatch(r"<.+>", token.content)}
        self.markers = tuple(sorted({*markers, tokenizer.eos_token}, key=len, reverse=True))
        self._marker = re.compile("|".join(map(re.escape, self.markers)))

    def apply(self, messages: Sequence[Mapping[str, Any]], settings: Mapping[str, Any], prompt: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=prompt, **settings
                )
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UserError(f"the chat template refuses this chat ({str(error).rstrip('.')})") from None

    def spell(self, messages: Sequence[Message], dialect: Dialect) -> list[dict[str, Any]]:
        """The messages as the template takes them."""
        ids: dict[str, str] = {}

        def call_id(given: str) -> str:
            return ids.setdefault(given, f"call{len(ids):05}") if dialect.short_ids else given

        def spell_call(call: Call) -> dict[str, Any]:
            arguments = call["arguments"]
            text = json.dumps(arguments, ensure_ascii=False) if dialect.text_arguments else arguments
            return {
                "id": call_id(call["id"]),
                "type": "function",
                "function": {"name": call["name"], "arguments": text},
            }

        spelt: list[dict[str, Any]] = []
        for message in messages:
            out: dict[str, Any] = {key: value for key, value in message.items() if key not in ("weight", "reasoning")}
            reasoning, answer = split_reasoning(message)
            if reasoning and self.takes_reasoning_field:
                out |= {"content": answer, **dict.fromkeys(REASONING_FIELDS, reasoning)}
            elif "reasoning" in message:
                out["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{answer}"
            elif message["role"] == "assistant" and "</think>" in answer and "</think>" in self._source:
                out["reasoning_content"] = ""  # Or else Qwen's template would take all before the tag for reasoning.
            if "tool_calls" in message:
                out["tool_calls"] = list(map(spell_call, message["tool_calls"]))
            if "tool_call_id" in message:
                out["tool_call_id"] = call_id(message["tool_call_id"])
            if "tool_calls" in message and not out["content"] and not dialect.empty_content:
                del out["content"]
            elif dialect.parts:
                out["content"] = [{"type": "text", "text": out["content"]}]
            spelt.append(out)
        return spelt

    @functools.cached_property
    def takes_parts(self) -> bool:
        """Whether content must be a list of parts."""
        try:
            return MARK not in self.apply([{"role": "user", "content": MARK}], {})
        except UserError:
            return True

    @functools.cached_property
    def takes_reasoning_field(self) -> bool:
        ask, reply = self.spell([_ASK, Message(role="assistant", content="b")], Dialect(self.takes_parts))
        try:
            return MARK in self.apply([ask, reply | dict.fromkeys(REASONING_FIELDS, MARK)], THINKING_ON)
        except UserError:
            return False

    def unknown_markers(self) -> list[str]:
        """What looks like a marker at the end of a reply, and is no token."""
        after = self._after_mark([_ASK, Message(role="assistant", content=MARK)])
        return [marker for marker in re.findall(r"<[^<>\s]+>", after) if marker not in self.markers]

    def thinks_only_if_asked(self) -> bool:
        ask = self.spell([_ASK], Dialect(self.takes_parts))
        return self.apply(ask, {}, prompt=True) != self.apply(ask, THINKING_ON, prompt=True)

    @functools.cached_property
    def ending(self) -> tuple[str, str]:
        """The marker that closes a reply, if the template has one, and what a finished chat has after that."""
        chat = [_ASK, Message(role="assistant", content=MARK)]
        last, history = self._after_mark(chat), self._after_mark([*chat, _ASK], prompt=True)
        markers = list(self._marker.finditer(last))
        if not markers:
            return "", ""
        # A reply may end in several markers. The last of them that history keeps too is the one that ends the turn.
        kept = len(os.path.commonprefix([last, history]))  # noqa: RUF071
        always_prompts = last == self._after_mark(chat, prompt=True)
        end = markers[0] if always_prompts else ([markers[0], *(m for m in markers if m.end() <= kept)])[-1]
        return end[0], last[end.end() :]

    @functools.cache  # noqa: B019
    def next_turn_marker(self, calls: bool) -> str:
        """Where a template closes no turn, the model stops by opening the next one, or else with EOS."""
        following = Message(role="tool", content="a") if calls else _ASK
        try:
            marker = self._marker.match(self._after_mark([_ASK, Message(role="assistant", content=MARK), following]))
        except UserError:
            marker = None
        return marker[0] if marker else str(self.tokenizer.eos_token)

    def _after_mark(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return self.apply(self.spell(messages, Dialect(self.takes_parts)), {}, prompt).partition(MARK)[2]
