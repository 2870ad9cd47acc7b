"""The losses of the recipes. A step's is the mean over its supervised tokens, or its rows for a classifier."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.training import chunks


@dataclass(frozen=True)
class Targets:
    """What a pass is to predict. It is worked out on the host, since finding labels on a device waits for it."""

    shape: tuple[int, ...]  # That of the labels.
    places: Tensor  # The outputs that predict something, counted through all rows.
    ids: Tensor

    @classmethod
    def of(cls, labels: Tensor, device: torch.device) -> "Targets":
        """Labels are one class per row, or one for each token, which the token before it predicts."""
        wanted = (labels if labels.ndim == 1 else functional.pad(labels[:, 1:], (0, 1), value=IGNORED)).flatten()
        places = (wanted != IGNORED).nonzero()[:, 0]
        return cls(tuple(labels.shape), *(part.to(device, non_blocking=True) for part in (places, wanted[places])))


class Scorer:
    """Losses from a model's logits, or without them where `sparing` has spared them.

    `head` is a language model's output layer, and `finish` what the model does to that layer's numbers, if known.
    """

    def __init__(self, head: Any, finish: chunks.Finish | None = None) -> None:
        self._head, self._finish = head, finish
        self._selected = False
        self._chunked: Tensor | None = None

    @contextlib.contextmanager
    def sparing(self, targets: Targets, smoothing: float = 0.0) -> Iterator[None]:
        """Give the output layer only the positions with a loss: in chunks if `finish` is known, or else as one row."""
        self._selected, self._chunked = False, None
        if self._head is None:
            yield
            return
        head, finish, stock = self._head, self._finish, self._head.forward

        # This runs inside the layer's call, where FSDP and ZeRO have gathered its weights.
        def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if hidden.shape[:-1] != targets.shape:
                return stock(hidden, *args, **kwargs)
            self._selected, hidden = True, hidden.flatten(0, -2).index_select(0, targets.places)
            if finish is None or not len(hidden):
                return stock(hidden[None], *args, **kwargs)
            carrier, self._chunked = chunks.token_losses(stock, head, finish, hidden, targets.ids, smoothing)
            return carrier

        own = vars(head).get("forward")
        head.forward = forward
        try:
            yield
        finally:
            del head.forward
            if own is not None:
                head.forward = own

    def losses(self, logits: Tensor, targets: Targets, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and each: of a row's class, or of predicting a next label."""
        if self._chunked is not None:
            return logits.float().sum() + self._chunked.sum(), self._chunked
        logits = logits.flatten(0, -2)
        if not self._selected:
            logits = logits.index_select(0, targets.places)
        each = functional.cross_entropy(logits.float(), targets.ids, reduction="none", label_smoothing=smoothing)
        return each.sum(), each


@dataclass(frozen=True)
class RowScores:
    """What an evaluation found, row by row."""

    sums: NDArray[Any]  # Each row's summed loss, with a hit or a miss for a classifier.
    counts: NDArray[Any]  # Its number of labels.

    @property
    def losses(self) -> NDArray[Any]:
        return self.sums[:, 0]

    def __add__(self, other: "RowScores") -> "RowScores":
        return RowScores(np.concatenate([self.sums, other.sums]), np.concatenate([self.counts, other.counts]))

    def means(self, prefix: str = "") -> dict[str, float]:
        means = self.sums.sum(0, dtype="float64") / self.counts.sum()
        return dict(zip((f"{prefix}loss", f"{prefix}accuracy"), means.tolist(), strict=False))
