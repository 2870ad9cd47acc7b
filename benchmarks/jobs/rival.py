"""One run as a practised user sets it, with TRL or Trainer and none of our code: JOB ROWS OUTPUT RATE BATCH SEED.

It takes AdamW for three epochs with a warm-up and linear decay, rows grouped by length, no evaluation, no checkpoint,
bf16 where the device has it, and a higher rate for a new head.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, Trainer, TrainingArguments

from benchmarks.jobs.catalog import JOBS, Job, Rows

HEAD_RATE = 1e-2


def word_labels(tokenizer: Any, words: list[str], numbers: list[int]) -> dict[str, list[int]]:
    """A word's label is on its first token."""
    encoded = tokenizer(words, is_split_into_words=True, truncation=True)
    owners = encoded.word_ids()
    first = [word is not None and word != before for before, word in zip([None, *owners], owners, strict=False)]
    return {**encoded, "labels": [numbers[word] if on else -100 for word, on in zip(owners, first, strict=True)]}


def with_head(job: Job, rows: Rows, tokenizer: Any, settings: dict[str, Any]) -> Trainer:
    if job.kind == "classes":
        names = sorted({row["label"] for row in rows})
        examples = [{**tokenizer(row["text"], truncation=True), "labels": names.index(row["label"])} for row in rows]
        kind, collator = transformers.AutoModelForSequenceClassification, transformers.DataCollatorWithPadding
    else:
        names = sorted({tag for row in rows for tag in row["tags"]})
        examples = [word_labels(tokenizer, row["tokens"], list(map(names.index, row["tags"]))) for row in rows]
        kind, collator = transformers.AutoModelForTokenClassification, transformers.DataCollatorForTokenClassification
    model = kind.from_pretrained(job.model, id2label=dict(enumerate(names)))
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters(), "lr": HEAD_RATE}]
    optimizer = torch.optim.AdamW(groups, settings["learning_rate"], weight_decay=0, fused=True)
    args = TrainingArguments(**settings)
    return Trainer(model, args, collator(tokenizer), examples, processing_class=tokenizer, optimizers=(optimizer, None))


def seq2seq(job: Job, rows: Rows, tokenizer: Any, settings: dict[str, Any]) -> Trainer:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.model)
    examples = [dict(tokenizer(row["prompt"], text_target=row["response"])) for row in rows]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return Trainer(model, TrainingArguments(**settings), collator, examples, processing_class=tokenizer)


def replies(row: dict[str, Any], tokenizer: Any) -> list[tuple[list[int], int]]:
    """For each reply: the chat's tokens up to its end of turn, and where the reply starts."""

    def tokens(count: int, prompt: bool) -> list[int]:
        text = tokenizer.apply_chat_template(
            row["messages"][:count], tools=row.get("tools"), add_generation_prompt=prompt, tokenize=False
        )
        return tokenizer(text if prompt else text.rstrip(), add_special_tokens=False)["input_ids"]

    places = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    return [(tokens(at + 1, False), len(tokens(at, True))) for at in places]


def chat(job: Job, rows: Rows, tokenizer: Any, settings: dict[str, Any]) -> Trainer:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    if job.template:
        tokenizer.chat_template = AutoTokenizer.from_pretrained(job.template).chat_template
    examples = []
    for turns in (replies(row, tokenizer) for row in rows):
        ids = turns[-1][0]
        mask = [int(any(start <= at < len(own) for own, start in turns)) for at in range(len(ids))]
        examples.append({"input_ids": ids, "completion_mask": mask})
    args = SFTConfig(**settings, max_length=None, completion_only_loss=True, gradient_checkpointing=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype="bfloat16" if args.bf16 else "float32")
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    data = Dataset.from_list(examples)
    return SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, peft_config=lora)


def main(name: str, train_file: str, output: str, rate: str, batch: str, seed: str) -> None:
    job, gpu = JOBS[name], torch.cuda.is_available()
    transformers.set_seed(int(seed))
    settings = {
        "output_dir": output,
        "learning_rate": float(rate),
        "per_device_train_batch_size": int(batch),
        "seed": int(seed),
        "num_train_epochs": 3,
        "warmup_steps": 0.1,
        "train_sampling_strategy": "group_by_length",
        "bf16": torch.cuda.is_bf16_supported() if gpu else torch.cpu._is_avx512_bf16_supported(),
        "use_cpu": not gpu,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = list(map(json.loads, Path(train_file).read_text(encoding="utf-8").splitlines()))
    build = {"chat": chat, "seq2seq": seq2seq}.get(job.kind, with_head)
    trainer = build(job, rows, AutoTokenizer.from_pretrained(job.model), settings)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
