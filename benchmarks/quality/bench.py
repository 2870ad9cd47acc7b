"""What all runs of a case share: the starting model, the rows, and how any optimizer's result is scored."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional

from benchmarks.quality import corpora, tokens
from benchmarks.quality.cases import Case
from benchmarks.quality.results import Score
from benchmarks.quality.tokens import IGNORED, Example

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_BF16 = torch.cuda.is_bf16_supported() if DEVICE.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
TOKENS_PER_BATCH = 512  # when scoring
UNRELATED_ROWS = 12
DPO_BETA = 0.1

_CLASSES = {
    "chat": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "preference": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
    "classes": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "regression": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "entities": (transformers.AutoModelForTokenClassification, "TOKEN_CLS"),
}


@dataclass(frozen=True)
class Folders:
    data: Path
    models: Path | None = None  # local copies, each under the last part of its Hub name

    def model(self, name: str) -> str:
        return str(self.models / Path(name).name) if self.models else name


class Bench:
    def __init__(self, case: Case, folders: Folders) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.case, self.source, self.bf16 = case, folders.model(case.model), case.bf16 and HAS_BF16
        tokenizer = self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        parts = corpora.READERS[case.data](folders.data)
        targets = [row[1] for part in parts for row in part]
        self.names = sorted({"classes": set(targets), "entities": set().union(*map(_tags, targets))}.get(case.task, ()))
        counts = case.rows, case.validation_rows, case.test_rows
        self.rows = corpora.Parts(*(self._usable(rows, count) for rows, count in zip(parts, counts, strict=True)))
        if len(self.rows.train) < case.rows:
            raise ValueError(f"{case.name} needs {case.rows} rows of {case.data}, not {len(self.rows.train)}.")
        self.train, self.validation, self.test = ([e for row in rows for e in self._encode(row)] for rows in self.rows)
        texts = corpora.unrelated_texts(folders.data)[:UNRELATED_ROWS] if case.is_language_model else []
        self.unrelated = [tokens.pretraining_example(text, case, tokenizer) for text in texts]
        self.vocabulary = self._cut_vocabulary() if case.cut else None
        whole_rows = case.task in ("classes", "regression")
        collator = transformers.DataCollatorWithPadding if whole_rows else transformers.DataCollatorForSeq2Seq
        self.collate = collator(tokenizer)
        self._pretrained = self._shrunk(self.load(self.source)) if case.is_language_model else None
        self._reference: dict[tuple[int, int], Tensor] = {}

    def _encode(self, row: corpora.Row) -> list[Example]:
        return tokens.encode(row, self.case, self.tokenizer, self.names)

    def _usable(self, rows: list[corpora.Row], count: int) -> list[corpora.Row]:
        """The first rows that keep a label when they are cut."""
        labelled = (row for row in rows if (torch.tensor(self._encode(row)[0]["labels"]) != IGNORED).any())
        return [row for _, row in zip(range(count), labelled, strict=False)]

    def _cut_vocabulary(self) -> list[int]:
        """The tokens that occur. The examples are renumbered to match, and padded with the first."""
        keys = ("input_ids", "labels") if self.case.is_language_model else ("input_ids",)
        examples = [*self.train, *self.validation, *self.test, *self.unrelated]
        kept = sorted({0, *(token for example in examples for key in keys for token in example[key])} - {IGNORED})
        numbers = {token: number for number, token in enumerate(kept)} | {IGNORED: IGNORED}
        for example in examples:
            example.update({key: [numbers[token] for token in example[key]] for key in keys})
        self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(0)
        return kept

    def _shrunk(self, model: Any) -> Any:
        if self.vocabulary:
            for table in {
                layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer
            }:
                table.data[: len(self.vocabulary)] = table.data[self.vocabulary]
            model.resize_token_embeddings(len(self.vocabulary))
        return model

    def load(self, source: str) -> Any:
        narrow = self.case.bf16_weights or (self.bf16 and self.case.lora_rank)
        settings: dict[str, Any] = {"dtype": torch.bfloat16 if narrow else torch.float32}
        if DEVICE.type == "cpu" and self.bf16:
            settings["attn_implementation"] = "eager"  # the CPU's fused attention is slow to differentiate in bf16
        if not self.case.is_language_model:
            settings |= {"num_labels": len(self.names) or 1, "dtype": torch.float32}
        model = _CLASSES[self.case.task][0].from_pretrained(source, **settings).to(DEVICE)
        model.config.use_cache = False
        return model

    def fresh_model(self, spare: bool = True) -> Any:
        """Without `spare` it takes the loaded model itself, which halves the memory, and so can be called only once."""
        model = self._shrunk(self.load(self.source)) if self._pretrained is None else self._pretrained
        model = copy.deepcopy(model) if spare and model is self._pretrained else model
        if not (rank := self.case.lora_rank):
            return model
        task = _CLASSES[self.case.task][1]
        return get_peft_model(model, LoraConfig(task, r=rank, lora_alpha=2 * rank, target_modules="all-linear"))

    def losses(self, model: Any, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each label's loss, what the model would answer, and the label."""
        inputs = dict(batch)
        labels = inputs["labels"] if self.case.task == "seq2seq" else inputs.pop("labels")
        if self.case.task == "regression":
            answers = model(**inputs).logits.float().flatten()
            return (answers - labels).square(), answers, labels
        if self.case.task in ("chat", "preference"):
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
            with _only_at(model.get_output_embeddings(), labels != IGNORED):
                logits = model(**inputs).logits
        else:
            logits = model(**inputs).logits[labels != IGNORED]
        labels = labels[labels != IGNORED]
        answers = labels if model.training else logits.argmax(-1)
        return functional.cross_entropy(logits.float(), labels, reduction="none"), answers, labels

    @torch.no_grad()
    def _by_example(self, model: Any, examples: list[Example]) -> list[tuple[Tensor, ...]]:
        training, found = model.training, {}
        model.eval()
        order = sorted(range(len(examples)), key=lambda at: len(examples[at]["input_ids"]))
        size = max(1, TOKENS_PER_BATCH // len(examples[order[-1]]["input_ids"]))
        for chosen in (order[at : at + size] for at in range(0, len(order), size)):
            batch = self.collate([dict(examples[at]) for at in chosen]).to(DEVICE)
            labels = batch["labels"].view(len(chosen), -1)[:, self.case.task in ("chat", "preference") :]
            with torch.autocast(DEVICE.type, torch.bfloat16, self.bf16):
                parts = (part.split((labels != IGNORED).sum(1).tolist()) for part in self.losses(model, batch))
            found.update(zip(chosen, zip(*parts, strict=True), strict=True))
        model.train(training)
        return [found[at] for at in range(len(examples))]

    def _margins(self, model: Any, examples: list[Example]) -> Tensor:
        sums = torch.stack([losses.sum() for losses, *_ in self._by_example(model, examples)])
        return sums[1::2] - sums[::2]

    def row_losses(self, model: Any, examples: list[Example]) -> Tensor:
        if self.case.task != "preference":
            return torch.stack([losses.sum() for losses, *_ in self._by_example(model, examples)])
        key = id(examples[0]), len(examples)
        if key not in self._reference:
            self._reference[key] = self._margins(self._pretrained, examples)
        return -functional.logsigmoid(DPO_BETA * (self._margins(model, examples) - self._reference[key]))

    def score(self, model: Any, examples: list[Example]) -> Score:
        if self.case.task == "preference" and examples is not self.unrelated:
            losses = self.row_losses(model, examples)
            return Score(float(losses.mean()), float((losses < math.log(2)).float().mean()))
        found = self._by_example(model, examples)
        losses, answers, labels = map(torch.cat, zip(*found, strict=True))
        if self.case.exact:  # greedy decoding gives the reply exactly if each of its tokens is the likeliest
            return Score(float(losses.mean()), sum(said.equal(wanted) for _, said, wanted in found) / len(found))
        if not self.names:
            return Score(float(losses.mean()))
        right, rare = (answers == labels).float(), labels != labels.mode().values
        return Score(float(losses.mean()), float(right.mean()), float(right[rare].mean()))


def _tags(target: Any) -> tuple[str, ...]:
    return target if isinstance(target, tuple) else ()


@contextlib.contextmanager
def _only_at(head: Any, wanted: Tensor) -> Iterator[None]:
    """Compute logits only where there is a label. The loss is the same, and a small model's step far shorter."""
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][wanted],)):
        yield
