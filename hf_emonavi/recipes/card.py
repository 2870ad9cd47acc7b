"""The model card. It names files without their folders, and holds no row of the data."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers import TrainingArguments

from hf_emonavi.recipes.models import BaseModel
from hf_emonavi.recipes.options import LoraOptions
from hf_emonavi.recipes.schedule import rows_per_step
from hf_emonavi.trainer import is_emonavi

TEMPLATE = """\
---
{metadata}
---

# {title}

{summary}

## Result

{result}

{stop_reason}

## Data and settings

{settings}

{optimizer}

## Use

Put this folder's path or Hub name in place of `RUN`. hf-emonavi is not needed.

```python
from {library} import {model_class}
from transformers import AutoTokenizer

model = {model_class}.from_pretrained("RUN")
tokenizer = AutoTokenizer.from_pretrained("RUN")
```
"""


def as_text(value: Any) -> str:
    """Spell with character references whatever Markdown or HTML could read as markup."""
    markup = r"[^\w .,/=+;-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", str(value))


def _table(heading: str, rows: dict[str, Any]) -> str:
    lines = [f"| {name} | {as_text(value)} |" for name, value in rows.items() if value is not None]
    return "\n".join([f"| {heading} | Value |", "|---|---|", *lines])


def _last_part(path: str | None) -> str | None:
    return None if path is None else Path(path).absolute().name


def render_card(base: BaseModel, args: TrainingArguments, results: dict[str, Any], optimizer_section: str) -> str:
    """The README.md of a run. `optimizer_section` is EmoNAVI's own, and empty for any other optimizer."""
    options = base.options
    lora = options if isinstance(options, LoraOptions) else None
    ours = is_emonavi(args.optim)
    optimizer = "EmoNAVI" if ours else getattr(args.optim, "value", args.optim)
    model = _last_part(base.name) if base.is_local else base.name
    hub_dataset = options.dataset_name if options.dataset_name and not Path(options.dataset_name).exists() else None
    metadata = ModelCardData(
        base_model=None if base.is_local else base.name,
        datasets=[hub_dataset] if hub_dataset else None,
        library_name="peft" if lora else "transformers",
        pipeline_tag="text-generation",
        tags=[*(["emonavi"] if ours else []), *(["lora"] if lora else []), "generated_from_trainer"],
    )
    result = {
        "Held-out loss, per token": f"{results['eval_loss']:.4f}",
        "Steps trained": results["steps"],
        "Epochs": f"{results['epoch']:.2f}",
        "Step of these weights": results["result_step"],
    }
    settings = {
        "Training data": hub_dataset or _last_part(options.train_file or options.dataset_name),
        "Training examples": results["train_examples"],
        "Held-out data": _last_part(options.eval_file),
        "Held-out examples": results["eval_examples"],
        "Most tokens per example": base.max_length(),
        "Rows per step": rows_per_step(args),
        "Processes": args.world_size,
        "Mixed precision": args.mixed_precision,
        "Seed": args.seed,
    }
    if lora:
        settings |= {
            "LoRA rank": lora.lora_r,
            "LoRA alpha": f"{lora.lora_alpha:g}",
            "LoRA dropout": lora.lora_dropout,
            "LoRA layers": ", ".join(lora.lora_target_modules),
        }
    if not ours:
        settings |= {
            "Learning rate": args.learning_rate,
            "Schedule": args.lr_scheduler_type.value,
            "Warm-up": args.warmup_steps,
            "Weight decay": args.weight_decay,
        }
    card = TEMPLATE.format(
        metadata=metadata.to_yaml(),
        title=as_text(_last_part(args.output_dir)),
        summary=f"{'A LoRA adapter for' if lora else 'A fine-tune of'} {as_text(model)}, trained with {optimizer}.",
        result=_table("Measure", result),
        stop_reason=results["stop_reason"],
        settings=_table("Setting", settings),
        optimizer=optimizer_section.strip(),
        library="peft" if lora else "transformers",
        model_class="AutoPeftModelForCausalLM" if lora else "AutoModelForCausalLM",
    )
    return re.sub(r"\n{3,}", "\n\n", card)
