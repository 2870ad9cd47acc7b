"""Read a file of prompts. A file of training rows is one too: its last replies are left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_emonavi.data.files import check_file, read_records
from hf_emonavi.data.layouts import USUAL_NAMES, listed, plain
from hf_emonavi.data.messages import is_message_list, read_messages
from hf_emonavi.data.options import COLUMNS
from hf_emonavi.data.records import as_text, is_blank, structure
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.task import Prompt

PARTS = ("messages", "prompt", "text", "first", "words")


def read_prompts(
    path: Path, column: str | None, opening: Sequence[Mapping[str, Any]], trained: Mapping[str, Any]
) -> list[tuple[dict[str, Any], Prompt]]:
    """Each row with its prompt, which may be empty.

    `opening` is the system message for prompts that have none. The columns among the `trained` settings come first.
    """
    own = {key.removesuffix("_column"): plain(name) for key, name in trained.items() if key in COLUMNS}
    named = [own[part] for part in ("prompt", "text") if part in own]
    wanted = [plain(column)] if column else named + [name for part in PARTS for name in USUAL_NAMES[part]]
    check_file(path)
    if path.suffix.lower() == ".txt":
        try:
            lines = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
        except UnicodeError as error:
            raise UserError(f"{path} is not UTF-8: {error}") from None
        records = [(str(path), {wanted[0] if column else "prompt": line}) for line in lines]
    else:
        records = list(read_records(path, lambda names: bool(set(wanted) & set(map(plain, names))), verbatim=True))
    names = list(dict.fromkeys(name for _, row in records for name in row))
    if records and not set(wanted) & set(map(plain, names)):
        raise UserError(f"{path}: no prompt among {listed(names)}. Name its column with --prompt_column.")
    found = []
    for where, row in records:
        cells = {plain(key): value for key, value in row.items()}
        if own.get("pair") in cells:
            cells["text_pair"] = cells[own["pair"]]
        found.append((row, _prompt(cells, wanted, where, opening)))
    if not any(prompt.text for _, prompt in found):
        raise UserError(f"{path} has no prompts.")
    return found


def _prompt(row: dict[str, Any], wanted: list[str], where: str, opening: Sequence[Mapping[str, Any]]) -> Prompt:
    def cell(part: str) -> str:
        return next((as_text(row[name], where) for name in USUAL_NAMES[part] if name in row), "")

    if (name := next((name for name in wanted if name in row), None)) is None or is_blank(row[name]):
        return Prompt("")
    if name in USUAL_NAMES["words"] and isinstance(words := structure(row[name]), list):
        return Prompt(" ".join(as_text(word, where) for word in words))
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
    return Prompt("\n\n".join(text for text in texts if text.strip()), opening, cell("pair") or None)
