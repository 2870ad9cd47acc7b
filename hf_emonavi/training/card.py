"""The card of a run."""

import re
from typing import Any

from huggingface_hub import EvalResult
from transformers import TrainingArguments

from hf_emonavi.runs.card import as_text, is_hub_name, last_part, markdown, render, shown_name, table
from hf_emonavi.runs.evaluation import Evaluation, comparison
from hf_emonavi.runs.records import Record
from hf_emonavi.trainer import is_emonavi
from hf_emonavi.training.job import Job
from hf_emonavi.training.options import LoraOptions

SUFFIXES = r"(\.(jsonl?|[ct]sv|parquet|txt|md|xlsx|conll|gz))+$"


def data_name(job: Job) -> str:
    return shown_name(job.options.dataset_name) if job.options.dataset_name else last_part(job.train.name)


def run_card(
    job: Job,
    results: dict[str, Any],
    before: Evaluation | None,
    after: Evaluation,
    record: Record,
    optimizer_section: str,
    processes: int,
) -> str:
    """The README.md of a run. `optimizer_section` is EmoNAVI's own, and empty for any other optimizer."""
    args, options, base = job.args, job.options, job.base
    adapter, task = isinstance(options, LoraOptions), job.task
    ours = is_emonavi(args.optim)
    model = base.name if adapter else base.origin  # An adapter needs the very weights that it was trained on.
    measures = {
        **{f"Held-out loss on stage {name}": f"{loss:.4f}" for name, loss in results.get("earlier_stages", {}).items()},
        "Steps trained": results["steps"],
        "Epochs": f"{results['epoch']:.2f}",
        "Step of these weights": results["result_step"],
    }
    hub_dataset = options.dataset_name if is_hub_name(options.dataset_name) else None
    scores = [
        EvalResult(task.pipeline_tag, hub_dataset or "custom", as_text(data_name(job)), name, value)
        for name, value in {"loss": after.loss, **after.metrics.scores}.items()
    ]
    licence, settings = base.licence(), _settings(job, record, processes) | ({} if ours else _peer_settings(args))
    return render(
        f"{shown_name(base.origin).rpartition('/')[2]}, tuned on {re.sub(SUFFIXES, '', data_name(job))}",
        f"{'A LoRA adapter for' if adapter else 'A fine-tune of'} {as_text(shown_name(model))}, for {task.title}, "
        f"trained with {'EmoNAVI' if ours else getattr(args.optim, 'value', args.optim)}."
        + (
            f" Its base has the licence {as_text(licence.get('license_name') or licence['license'])}."
            if "license" in licence
            else ""
        ),
        [
            f"## Result\n\n{markdown(comparison(before, after, ('Before', 'After')))}",
            f"{results['verdict']} The loss is per {task.unit}. {results['stop_reason']}",
            table("Measure", measures),
            f"## Data and settings\n\n{table('Setting', settings)}",
            optimizer_section,
        ],
        record,
        task,
        adapter=adapter,
        tags=[*["emonavi"] * ours, "generated_from_trainer"],
        base_model=model if is_hub_name(model) else None,
        datasets=[hub_dataset] if hub_dataset else None,
        model_name=as_text(last_part(args.output_dir)),
        eval_results=scores,
        **licence,
    )


def _settings(job: Job, record: Record, processes: int) -> dict[str, Any]:
    args, options = job.args, job.options
    settings = {
        "Training data": data_name(job),
        "Shard": options.shard,
        "Training examples": len(job.corpus.train),
        "Of those, replayed from earlier stages": job.corpus.replayed or None,
        "Held-out data": options.eval_file and ", ".join(map(last_part, options.eval_file)),
        "Held-out examples": len(job.corpus.held_out),
        "Labels": len(job.task.labels) or None,
        "Most tokens per example": job.encoder.max_length,
        "Blocks trained": options.blocks,
        "Rows per step": record.batch["rows_per_step"],
        "Processes": processes,
        "Mixed precision": args.mixed_precision,
        "Metric": job.judge and job.judge.name,
        "DPO beta": options.dpo_beta,
        "Seed": args.seed,
    }
    if isinstance(options, LoraOptions):
        settings |= {
            "LoRA rank": options.lora_r,
            "LoRA alpha": f"{options.lora_alpha:g}",
            "LoRA dropout": options.lora_dropout,
            "LoRA layers": ", ".join(sorted({name.split(".")[-1] for name in options.lora_target_modules or []})),
            "DoRA": options.use_dora or None,
            "rsLoRA": options.use_rslora or None,
            "Trained whole": ", ".join(options.modules_to_save or []) or None,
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


def history_line(job: Job, results: dict[str, Any]) -> str:
    options, trained = job.options, "the weights"
    if isinstance(options, LoraOptions):
        trained = "the same adapter" if options.adapter else f"a new adapter of rank {options.lora_r}"
    blocks = "" if options.blocks == "all" else f" (blocks: {options.blocks})"
    shard = f" (shard {options.shard})" if options.shard else ""
    return (
        f"{'Stage' if job.stage.names else 'Run'} {last_part(job.args.output_dir)} trained {trained}{blocks} on "
        f"{data_name(job)}{shard} for {results['result_step']} steps, to a held-out loss of {results['eval_loss']:.4f}."
    )
