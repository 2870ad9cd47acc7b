"""Model cards. They name files without their folders, hold no row of the data, and keep users' names as text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from hf_emonavi.runs.records import Record
from hf_emonavi.tasks.task import Task

TEMPLATE = Path(__file__).parents[1] / "model_cards" / "template.md"
HERE = 'name = "."  # this folder'  # An upload puts the repository in its place.


def as_text(value: Any) -> str:
    """Spell with character references whatever Markdown or HTML could read as markup."""
    markup = r"[^\w .,/=+;:()%±-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?! )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", str(value))


def table(heading: str, rows: dict[str, Any]) -> str:
    return markdown([(heading, "Value"), *(row for row in rows.items() if row[1] is not None)])


def last_part(path: str | Path) -> str:
    return Path(path).resolve().name


def is_hub_name(name: str | None) -> bool:
    """Whether a model's or dataset's name may be shown whole, which the path of a folder may not."""
    return name is not None and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def shown_name(name: str) -> str:
    return name if is_hub_name(name) else last_part(name)


def markdown(rows: Sequence[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(as_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def render(
    title: str,
    summary: str,
    sections: Sequence[str],
    record: Record,
    task: Task,
    *,
    adapter: bool,
    tags: Sequence[str],
    **metadata: Any,
) -> str:
    """Fill the template. `record` is the run's, with its history."""
    data = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=task.pipeline_tag,
        tags=[*tags, *["lora"] * adapter],
        **metadata,
    )
    history = "\n".join(f"{number}. {as_text(line)}" for number, line in enumerate(record.history, 1))
    parts = [*sections, f"## History\n\n{history}" if len(record.history) > 1 else ""]
    return TEMPLATE.read_text(encoding="utf-8").format(
        metadata=data.to_yaml(),
        title=as_text(title),
        summary=summary,
        code=f"{_loading(task, adapter, bool(record.task))}\n{task.usage(record.chat is not False)}",
        sections="\n\n".join(part.strip() for part in parts if part),
    )


def _loading(task: Task, adapter: bool, ours: bool) -> str:
    """PEFT takes all settings from an adapter's base, so the example must give it those that training changed."""
    kind, settings, before, after = f"Auto{'Peft' * adapter}ModelFor{task.auto}", task.loading_settings(), [], []
    imports = [f"from peft import {kind}", "from transformers import AutoTokenizer"]
    if not adapter:
        imports = [f"from transformers import {kind}, AutoTokenizer"]
    elif task.labels:
        imports = ["import json", "", imports[0], f"{imports[1]}, utils"]
        before = ['labels = json.load(open(utils.cached_file(name, "labels.json")))']
        settings += ", id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True"
        after = ["model.config.get_text_config().pad_token_id = tokenizer.pad_token_id"]
    elif ours:
        imports[1] += ", GenerationConfig"
        after = ["model.get_base_model().generation_config = GenerationConfig.from_pretrained(name)"]
    loads = [f"model = {kind}.from_pretrained(name{settings})", "tokenizer = AutoTokenizer.from_pretrained(name)"]
    return "\n".join([*imports, "", HERE, *before, *loads, *after])
