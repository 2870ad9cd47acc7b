"""Read a file of prompts. A file of training rows is one too: its last replies are left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_emonavi.data.files import check_file, read_records
from hf_emonavi.data.layouts import USUAL_NAMES, listed, plain
from hf_emonavi.data.messages import is_message_list, read_messages
from hf_emonavi.data.records import as_text
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.task import Prompt

PARTS = ("messages", "prompt", "text", "first")


def read_prompts(path: Path, column: str | None, opening: Sequence[Mapping[str, Any]]) -> list[Prompt]:
    """`opening` is the system message for prompts that have none."""
    wanted = [plain(column)] if column else [name for part in PARTS for name in USUAL_NAMES[part]]
    check_file(path)
    if path.suffix.lower() == ".txt":
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except UnicodeError as error:
            raise UserError(f"{path} is not UTF-8: {error}") from None
        prompts = [Prompt(line, opening) for line in lines if line.strip()]
    else:
        records = read_records(path, lambda names: bool(set(wanted).intersection(map(plain, names))))
        prompts = [
            _prompt({plain(key): value for key, value in row.items()}, wanted, where, opening) for where, row in records
        ]
    if not prompts:
        raise UserError(f"{path} has no prompts.")
    return prompts


def _prompt(row: dict[str, Any], wanted: list[str], where: str, opening: Sequence[Mapping[str, Any]]) -> Prompt:
    def cell(part: str) -> str:
        return next((as_text(row[name], where) for name in USUAL_NAMES[part] if name in row), "")

    if (name := next((name for name in wanted if name in row), None)) is None:
        raise UserError(f"{where}: no prompt among {listed(list(row))}. Name its column with --prompt_column.")
    if any(row.get(key) for key in USUAL_NAMES["tools"]):
        raise UserError(f"{where}: `generate` takes no tools. `emonavi eval` scores a model's tool calls.")
    if system := cell("system"):
        opening = [{"role": "system", "content": system}]
    if name in USUAL_NAMES["messages"] or is_message_list(row[name]):
        messages = read_messages(row[name], where, lambda *_: None)
        if (last := max((at for at, one in enumerate(messages) if one["role"] == "user"), default=None)) is None:
            raise UserError(f"{where}: the chat has no user message.")
        own = messages[0]["role"] == "system"
        return Prompt(messages[last]["content"], [*(() if own else opening), *messages[:last]])
    texts = [as_text(row[name], where), cell("input") if name == "instruction" else ""]
    if not (text := "\n\n".join(text for text in texts if text.strip())):
        raise UserError(f"{where}: the prompt is empty.")
    return Prompt(text, opening, cell("pair") or None)
