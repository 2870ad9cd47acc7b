"""Bursts of batches whose labels are random."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.quality.tokens import IGNORED, Example

PERIOD = 50  # batches
BURST = range(30, 40)  # those of each period that are bad


class Bursts:
    """A collator that spoils some of another's batches. It counts them, so it must run in the training process."""

    def __init__(self, collate: Callable[[list[Example]], Any], classes: int, seed: int) -> None:
        self.collate, self.classes = collate, classes
        self.generator = torch.Generator().manual_seed(seed)
        self.batches = 0

    def __call__(self, rows: list[Example]) -> Any:
        batch = self.collate(rows)
        if self.batches % PERIOD in BURST:
            labels = batch["labels"]
            wrong = torch.randint(self.classes, labels.shape, generator=self.generator)
            batch["labels"] = torch.where(labels == IGNORED, labels, wrong)
        self.batches += 1
        return batch
