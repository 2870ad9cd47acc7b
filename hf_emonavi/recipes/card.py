"""Model cards. They name files without their folders, hold no row of the data, and keep users' names as text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from transformers import TrainingArguments

from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.options import LoraOptions
from hf_emonavi.recipes.schedule import rows_per_step
from hf_emonavi.trainer import is_emonavi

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
    record: dict[str, Any],
    *,
    adapter: bool,
    tags: Sequence[str],
    **metadata: Any,
) -> str:
    """Fill the template. `record` is the run's, with its history and any labels."""
    classify = bool(record["labels"])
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
        pipeline_tag=_task(classify),
        tags=[*tags, *["lora"] * adapter],
        **metadata,
    )
    history = "\n".join(f"{number}. {as_text(line)}" for number, line in enumerate(record["history"], 1))
    parts = [*sections, f"## History\n\n{history}" if len(record["history"]) > 1 else ""]
    return TEMPLATE.read_text(encoding="utf-8").format(
        metadata=data.to_yaml(),
        title=as_text(last_part(folder)),
        summary=summary,
        sections="\n\n".join(part.strip() for part in parts if part),
        loading=loading,
    )


def _task(classify: bool) -> str:
    return "text-classification" if classify else "text-generation"


def data_name(job: Job) -> str:
    return shown_name(job.options.dataset_name) if job.options.dataset_name else last_part(job.train.name)


def run_card(job: Job, results: dict[str, Any], record: dict[str, Any], optimizer_section: str) -> str:
    """The README.md of a run. `optimizer_section` is EmoNAVI's own, and empty for any other optimizer."""
    args, options, base = job.args, job.options, job.base
    adapter, classify = isinstance(options, LoraOptions), bool(job.corpus.labels)
    ours = is_emonavi(args.optim)
    model = base.name if adapter else base.origin  # An adapter needs the very weights that it was trained on.
    measures = {
        f"Held-out loss, per {'row' if classify else 'token'}": f"{results['eval_loss']:.4f}",
        "Held-out accuracy": f"{results['eval_accuracy']:.4f}" if classify else None,
        **{f"Held-out loss on stage {name}": f"{loss:.4f}" for name, loss in results.get("earlier_stages", {}).items()},
        "Steps trained": results["steps"],
        "Epochs": f"{results['epoch']:.2f}",
        "Step of these weights": results["result_step"],
    }
    hub_dataset = options.dataset_name if is_hub_name(options.dataset_name) else None
    scores = [
        EvalResult(_task(classify), hub_dataset or "custom", as_text(data_name(job)), name, results[f"eval_{name}"])
        for name in ("loss", "accuracy")
        if f"eval_{name}" in results
    ]
    return render(
        args.output_dir,
        f"{'A LoRA adapter for' if adapter else 'A fine-tune of'} {as_text(shown_name(model))}, "
        f"trained with {'EmoNAVI' if ours else getattr(args.optim, 'value', args.optim)}.",
        [
            f"## Result\n\n{table('Measure', measures)}\n\n{results['stop_reason']}",
            f"## Data and settings\n\n{table('Setting', _settings(job) | ({} if ours else _peer_settings(args)))}",
            optimizer_section,
        ],
        record,
        adapter=adapter,
        tags=[*["emonavi"] * ours, "generated_from_trainer"],
        base_model=model if is_hub_name(model) else None,
        datasets=[hub_dataset] if hub_dataset else None,
        model_name=as_text(last_part(args.output_dir)),
        eval_results=scores,
    )


def _settings(job: Job) -> dict[str, Any]:
    args, options = job.args, job.options
    settings = {
        "Training data": data_name(job),
        "Shard": options.shard,
        "Training examples": len(job.corpus.train),
        "Of those, replayed from earlier stages": job.corpus.replayed or None,
        "Held-out data": options.eval_file and last_part(options.eval_file),
        "Held-out examples": len(job.corpus.held_out),
        "Labels": len(job.corpus.labels) or None,
        "Most tokens per example": job.base.max_length(),
        "Blocks trained": options.blocks,
        "Rows per step": rows_per_step(args),
        "Processes": args.world_size,
        "Mixed precision": args.mixed_precision,
        "Seed": args.seed,
    }
    if isinstance(options, LoraOptions):
        settings |= {
            "LoRA rank": options.lora_r,
            "LoRA alpha": f"{options.lora_alpha:g}",
            "LoRA dropout": options.lora_dropout,
            "LoRA layers": ", ".join(sorted({name.split(".")[-1] for name in options.lora_target_modules or []})),
            "Base in 4 bits": options.load_in_4bit or None,
        }
    return settings


def _peer_settings(args: TrainingArguments) -> dict[str, Any]:
    return {
        "Learning rate": args.learning_rate,
        "Schedule": args.lr_scheduler_type.value,
        "Warm-up": args.warmup_steps,
        "Weight decay": args.weight_decay,
    }
