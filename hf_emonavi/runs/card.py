"""Model cards. They name files without their folders, hold no row of the data, and keep users' names as text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from hf_emonavi.runs.records import Record

TEMPLATE = Path(__file__).parents[1] / "model_cards" / "template.md"


def as_text(value: Any) -> str:
    """Spell with character references whatever Markdown or HTML could read as markup."""
    markup = r"[^\w .,/=+;:()-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?! )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", str(value))


def table(heading: str, rows: dict[str, Any]) -> str:
    lines = [f"| {as_text(name)} | {as_text(value)} |" for name, value in rows.items() if value is not None]
    return "\n".join([f"| {heading} | Value |", "|---|---|", *lines])


def last_part(path: str | Path) -> str:
    return Path(path).resolve().name


def is_hub_name(name: str | None) -> bool:
    """Whether a model's or dataset's name may be shown whole, which the path of a folder may not."""
    return name is not None and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def shown_name(name: str) -> str:
    return name if is_hub_name(name) else last_part(name)


def render(
    folder: str | Path,
    summary: str,
    sections: Sequence[str],
    record: Record,
    *,
    adapter: bool,
    tags: Sequence[str],
    **metadata: Any,
) -> str:
    """Fill the template. `record` is the run's, with its history and any labels."""
    classify = bool(record.labels)
    kind = "SequenceClassification" if classify else "CausalLM"
    if adapter:
        imports = f"from peft import AutoPeftModelFor{kind}\nfrom transformers import AutoTokenizer\n\n"
        loading = f'{imports}model = AutoPeftModelFor{kind}.from_pretrained("RUN")'
        if classify:
            loading = (
                f"import json\n\n{imports.replace('AutoTokenizer', 'AutoTokenizer, utils')}"
                'labels = json.load(open(utils.cached_file("RUN", "labels.json")))\n'
                f'model = AutoPeftModelFor{kind}.from_pretrained("RUN", id2label=dict(enumerate(labels)))'
            )
    else:
        loading = f"from transformers import AutoModelFor{kind}, AutoTokenizer\n\n"
        loading += f'model = AutoModelFor{kind}.from_pretrained("RUN")'
    data = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=pipeline_tag(classify),
        tags=[*tags, *["lora"] * adapter],
        **metadata,
    )
    history = "\n".join(f"{number}. {as_text(line)}" for number, line in enumerate(record.history, 1))
    parts = [*sections, f"## History\n\n{history}" if len(record.history) > 1 else ""]
    return TEMPLATE.read_text(encoding="utf-8").format(
        metadata=data.to_yaml(),
        title=as_text(last_part(folder)),
        summary=summary,
        sections="\n\n".join(part.strip() for part in parts if part),
        loading=loading,
    )


def pipeline_tag(classify: bool) -> str:
    return "text-classification" if classify else "text-generation"
