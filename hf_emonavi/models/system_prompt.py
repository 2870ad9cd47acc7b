"""Make the system prompt that all training rows had the default of a saved chat template."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from hf_emonavi.data.template import Template

START = "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}{%- set messages = [{"
END = "}] + messages %}{%- endif %}{# The system prompt of training. #}"


def without_default(template: Any) -> Any:
    """The template that training used. A tokenizer may have several, by name."""
    if isinstance(template, dict):
        return {name: without_default(one) for name, one in template.items()}
    while template and template.startswith(START) and END + "\n" in template:
        template = template.partition(END + "\n")[2]
    return template


def save_default(folder: Path, system: str | None, trust_remote_code: bool) -> None:
    """A client that sends only the user's turn then gets the prompt that was trained."""
    paths = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    if not (system and paths):
        return
    content = json.dumps(system, ensure_ascii=False)
    if Template(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)).takes_parts:
        content = f"[{{'type': 'text', 'text': {content}}}]"
    for path in paths:
        template = without_default(path.read_text(encoding="utf-8"))
        path.unlink()  # It may be a second name for another folder's file.
        path.write_text(f"{START}'role': 'system', 'content': {content}{END}\n{template}", encoding="utf-8")
