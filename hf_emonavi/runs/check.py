"""The files are the model: the check that ends every run, fold and export."""

import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_emonavi.data.examples import take
from hf_emonavi.data.tokens import Encoder
from hf_emonavi.models.system_prompt import without_default
from hf_emonavi.runs.records import EXAMPLES
from hf_emonavi.tasks.task import Task
from hf_emonavi.training.answers import spread
from hf_emonavi.training.scoring import Scorer

CHECKED_ROWS, KEPT_ROWS = 8, 32
TOLERANCE = {True: 0.005, False: 0.2}  # Of a row's loss, by whether all was computed in fp32.
TEXTS = ("One.", "A second text, with 12 more.", "And a third?")


@dataclass(frozen=True)
class Expected:
    """What a model did before it was saved. `losses` are those of `examples`, per unit, if they are known."""

    tokenizer: PreTrainedTokenizerBase
    examples: Dataset
    losses: Sequence[float] | None
    in_fp32: bool

    def mismatch(self, folder: Path, model: Any, task: Task, precision: str, trust_remote_code: bool) -> str | None:
        """How the files differ. `model` has been loaded from them."""
        saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        texts = self.tokenizer.batch_decode(self.examples["input_ids"][:], clean_up_tokenization_spaces=False)
        ours, theirs = (
            (without_default(one.chat_template), one(texts, text_target=texts, verbose=False).data)
            for one in (self.tokenizer, saved)
        )
        if ours != theirs:
            return "its tokenizer or chat template gives other tokens than training had"
        if self.losses is None:
            return None
        trivial = None if task.measure else task.trivial(self.examples)  # A regression's loss has the data's units.
        found = row_losses(model, task, self.tokenizer, self.examples, precision)
        exact = self.in_fp32 and precision == "no" and model.dtype == torch.float32
        return loss_mismatch(self.losses, found, exact, (trivial and trivial[1]) or 1.0)


def row_losses(model: Any, task: Task, tokenizer: Any, examples: Dataset, precision: str = "no") -> list[float]:
    """In a plain padded batch."""
    return [row.loss / row.units for row in Scorer.of(model, task, tokenizer, None, precision, False).rows(examples)]


def loss_mismatch(then: Sequence[float], now: Sequence[float], exact: bool, unit: float = 1.0) -> str | None:
    # The median, since rounding can send a token to another expert.
    gap = statistics.median(abs(one - other) for one, other in zip(then, now, strict=True))
    if gap <= TOLERANCE[exact] * (statistics.median(then) + 0.1 * unit):
        return None
    return f"{len(now)} rows had a loss of {statistics.fmean(then):.4g}, and now have {statistics.fmean(now):.4g}"


def keep_examples(held_out: Dataset, folder: Path) -> None:
    """So that a fold or an export can be checked when the data has moved."""
    kept = take(held_out, spread(range(len(held_out)), KEPT_ROWS)).to_dict()
    kept.pop("fields", None)
    (folder / EXAMPLES).write_text(json.dumps(kept), encoding="utf-8")


def kept_examples(folder: Path, task: Task, tokenizer: PreTrainedTokenizerBase, most_tokens: int) -> Dataset:
    """Some of the run's held-out examples, the shortest first. Where a folder has none, they are made up."""
    if (folder / EXAMPLES).is_file():
        examples = Dataset.from_dict(json.loads((folder / EXAMPLES).read_bytes()))
    else:
        made = [one for text in TEXTS for one in task.encode(_row(text, task), Encoder(tokenizer, 32))]
        examples = Dataset.from_list([{"length": len(one["input_ids"]), "asked": []} | one for one in made])
    lengths = examples["length"][:]
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    fitting = sum(total <= most_tokens for total in itertools.accumulate(sorted(lengths)))
    return take(examples, order[: max(2, fitting)])


def _row(text: str, task: Task) -> Any:
    """With the columns of any task."""
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    label = task.labels[0] if len(task.labels) > 1 else "0"
    labels = {"label": label, "labels": task.labels[:1], "words": [text], "tags": task.labels[:1]}
    return {"text": text, "messages": chat if task.auto == "Seq2SeqLM" else [], **labels}
