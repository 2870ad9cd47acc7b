"""Loss and accuracy on fixed rows, computed the same way for every optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.quality.corpora import IGNORED, Row

TOKENS_PER_BATCH = 1024


def batches(rows: list[Row], collate: Callable[[list[Row]], Any], device: torch.device) -> list[Any]:
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))
    size = TOKENS_PER_BATCH // len(ordered[-1]["input_ids"]) if rows else 1
    return [collate(ordered[at : at + size]).to(device) for at in range(0, len(ordered), size)]


@torch.no_grad()
def score(model: Any, data: list[Any], shifted: bool) -> tuple[float, float]:
    """The mean loss and the accuracy over all labels. `shifted`: each position predicts the next one's label."""
    was_training = model.training
    model.eval()
    loss = correct = count = 0
    for batch in data:
        output = model(**batch)
        logits, labels = output.logits, batch["labels"]
        if shifted:
            logits, labels = logits[:, :-1], labels[:, 1:]
        labelled = (labels != IGNORED).sum()
        loss += output.loss * labelled
        correct += (logits.argmax(-1) == labels).sum()
        count += labelled
    model.train(was_training)
    return float(loss / count), float(correct / count)
