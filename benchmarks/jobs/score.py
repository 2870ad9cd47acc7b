"""Score a saved result on a job's test rows, with stock libraries only, so that both sides are judged alike."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from benchmarks.jobs.catalog import Job, Rows
from benchmarks.jobs.rival import replies, word_labels

BATCH = 16


def _outputs(model: Any, collate: Any, examples: Rows) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The logits and labels of each example, without its ignored positions."""
    examples = sorted(examples, key=lambda example: len(example["input_ids"]))
    for start in range(0, len(examples), BATCH):
        batch = collate(examples[start : start + BATCH]).to(model.device)
        labels = batch["labels"] if model.config.is_encoder_decoder else batch.pop("labels")
        for logits, own in zip(model(**batch).logits.float(), labels, strict=True):
            yield (logits[own != -100], own[own != -100]) if own.ndim else (logits[None], own[None])


def _entities(tags: list[str]) -> set[tuple[int, int, str]]:
    """As the CoNLL script reads them: an entity starts at B-, or at an I- that continues none."""
    found, kinds = set(), [tag[2:] for tag in tags]
    for at, tag in enumerate(tags):
        if tag != "O" and (tag[0] == "B" or not at or kinds[at - 1] != kinds[at]):
            length = len(list(itertools.takewhile(f"I-{kinds[at]}".__eq__, tags[at + 1 :])))
            found.add((at, length, kinds[at]))
    return found


def _language_model(folder: Path, tokenizer: Any, rows: Rows) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    from peft import AutoPeftModelForCausalLM

    model = _placed(AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32").merge_and_unload())
    for row in rows:
        turns = replies(row, tokenizer)
        ids = torch.tensor(turns[-1][0], device=model.device)
        places = [torch.arange(start - 1, len(own) - 1, device=model.device) for own, start in turns]
        logits = model(ids[None], logits_to_keep=torch.cat(places), use_cache=False).logits[0]
        yield from zip(logits.split(list(map(len, places))), (ids[own + 1] for own in places), strict=True)


def _placed(model: Any) -> Any:
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def score(job: Job, folder: Path, rows: Rows) -> dict[str, float]:
    """The mean loss and the share of right answers. A greedy answer is right if each of its tokens is the likeliest."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if job.kind == "chat":
        outputs = _language_model(folder, tokenizer, rows)
    elif job.kind == "seq2seq":
        model = _placed(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder))
        examples = [dict(tokenizer(row["prompt"], text_target=row["response"])) for row in rows]
        outputs = _outputs(model, transformers.DataCollatorForSeq2Seq(tokenizer), examples)
    elif job.kind == "classes":
        model = _placed(transformers.AutoModelForSequenceClassification.from_pretrained(folder))
        numbers = {name: number for number, name in model.config.id2label.items()}
        examples = [{**tokenizer(row["text"], truncation=True), "labels": numbers[row["label"]]} for row in rows]
        outputs = _outputs(model, transformers.DataCollatorWithPadding(tokenizer), examples)
    else:
        model = _placed(transformers.AutoModelForTokenClassification.from_pretrained(folder))
        numbers = {name: number for number, name in model.config.id2label.items()}
        examples = [word_labels(tokenizer, row["tokens"], [numbers[tag] for tag in row["tags"]]) for row in rows]
        outputs = _outputs(model, transformers.DataCollatorForTokenClassification(tokenizer), examples)
    total, pairs = 0.0, []
    for logits, labels in outputs:
        total += float(functional.cross_entropy(logits, labels, reduction="sum"))
        pairs.append((logits.argmax(-1).tolist(), labels.tolist()))
    right = sum(given == wanted for given, wanted in pairs) / len(pairs)
    if job.kind == "entities":
        spans = [[_entities([model.config.id2label[number] for number in side]) for side in pair] for pair in pairs]
        right = 2 * sum(len(a & b) for a, b in spans) / sum(len(a) + len(b) for a, b in spans)
    return {"loss": total / sum(len(wanted) for _, wanted in pairs), "right": right}
