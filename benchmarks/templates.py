"""Which kinds of chat can be trained under each chat template that TRL ships.

    python -m benchmarks.templates

This prints the table of docs/reference/templates.md. It needs no model: each template gets a byte-level tokenizer that
knows the markers which the template names.
"""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_emonavi.data.chat import ChatFormat
from hf_emonavi.data.converting import to_rows
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.omissions import Omissions
from hf_emonavi.data.rows import Row
from hf_emonavi.errors import UserError

MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "The weather", "parameters": CITY}}]


def said(role: str, content: str | None, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def calls(*cities: str) -> list[dict[str, Any]]:
    """A reply that asks for the weather in these cities, and the results."""
    functions = {f"call_{city}_id": {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'} for city in cities}
    made = [{"id": name, "type": "function", "function": function} for name, function in functions.items()]
    results = [said("tool", f"{degrees} degrees", tool_call_id=name) for degrees, name in enumerate(functions, 17)]
    return [said("assistant", None, tool_calls=made), *results]


FIRST = [said("user", "Question one?"), said("assistant", "Answer one.")]
SECOND = [said("user", "Question two?"), said("assistant", "Answer two.")]
CHATS: dict[str, dict[str, Any]] = {
    "Plain": {"messages": FIRST},
    "Multi-turn": {"messages": [*FIRST, *SECOND]},
    "System": {"messages": [said("system", "House rules."), *FIRST, *SECOND]},
    "Tools": {"messages": [FIRST[0], *calls("Oslo"), FIRST[1], *SECOND], "tools": TOOLS},
    "Parallel calls": {"messages": [FIRST[0], *calls("Oslo", "Lima"), FIRST[1]], "tools": TOOLS},
    "Reasoning": {
        "messages": [
            FIRST[0],
            said("assistant", "Answer one.", reasoning_content="Thought one."),
            SECOND[0],
            said("assistant", "<think>\nThought two.\n</think>\n\nAnswer two."),
        ]
    },
}


def shipped() -> dict[str, str]:
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def tokenizer_for(template: str) -> PreTrainedTokenizerFast:
    backend = Tokenizer(
        models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKER.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def as_row(record: dict[str, Any]) -> Row:
    return next(to_rows([("row 1", record)], Columns(), "the chat", Omissions(lambda note: None)))[1]


def outcomes(template: str) -> Iterator[str]:
    chat = ChatFormat(tokenizer_for(template))
    for record in CHATS.values():
        try:
            chat.turns(as_row(record))
            yield "yes"
        except UserError:
            yield "refused"


def table(results: dict[str, tuple[str, ...]]) -> str:
    """Templates with the same results share a line. `x_training` is listed only if it differs from `x`."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, result in results.items():
        if not name.endswith("_training") or results.get(name.removesuffix("_training")) != result:
            groups.setdefault(result, []).append(name)
    lines = [[*result, ", ".join(groups[result])] for result in sorted(groups, reverse=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in [[*CHATS, "Templates"], ["---"] * (len(CHATS) + 1), *lines])


if __name__ == "__main__":
    print(table({name: tuple(outcomes(template)) for name, template in shipped().items()}))
