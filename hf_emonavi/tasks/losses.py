"""The losses of the recipes. A step's is the mean over its supervised tokens, or its rows for a classifier."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import EvalPrediction

from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.tasks import chunks


def _targets(labels: Tensor) -> Tensor:
    """What each position is to predict."""
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


class Scorer:
    """Losses from a model's logits, or without them where `sparing` has spared them.

    `head` is a language model's output layer. With `in_chunks`, its logits must be the model's, unchanged.
    """

    def __init__(self, head: nn.Module | None, in_chunks: bool = False, smoothing: float = 0.0) -> None:
        self._head, self._in_chunks, self._smoothing = head, in_chunks, smoothing
        self._chunked: tuple[Tensor, Tensor] | None = None

    @contextlib.contextmanager
    def sparing(self, labels: Tensor) -> Iterator[None]:
        """Give the output layer only the positions that carry a loss, as one row, or in chunks if they are many."""
        if self._head is None or labels.ndim == 1:
            yield
            return
        targets = _targets(labels)
        wanted = targets != IGNORED

        def select(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            if not inputs or inputs[0].shape[:-1] != wanted.shape:
                return inputs
            hidden = inputs[0][wanted]
            if self._in_chunks and len(hidden) > chunks.tokens_per_chunk(head, hidden.device):
                self._chunked = chunks.token_losses(head, hidden, targets[wanted], self._smoothing * head.training)
                hidden = hidden[:0]
            return hidden[None], *inputs[1:]

        self._chunked = None
        with self._head.register_forward_pre_hook(select):
            yield

    def _losses(self, logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and each: of a row's class, or of predicting a next label."""
        if self._chunked is not None:
            found, self._chunked = self._chunked, None
            return found
        if labels.ndim > 1:
            wanted = _targets(labels) != IGNORED
            logits = logits[wanted] if logits.shape[:-1] == wanted.shape else logits.squeeze(0)
            labels = _targets(labels)[wanted]
        each = functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
        return each.sum(), each

    def share_of_step(self, outputs: Any, labels: Tensor, num_items_in_batch: Any) -> Tensor:
        """Divides by the labels of the whole step, which some models' own losses do not."""
        return self._losses(outputs.logits, labels, self._smoothing)[0] / num_items_in_batch

    def row_scores(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each row its summed loss, with a hit or a miss for a classifier, and its number of labels."""
        each = self._losses(logits, labels, 0.0)[1]
        if labels.ndim == 1:
            columns = [each, (logits.argmax(-1) == labels).float()]
        else:
            columns = [each.new_zeros(labels.shape).masked_scatter(_targets(labels) != IGNORED, each).sum(1)]
        return torch.stack(columns, 1), (labels != IGNORED).view(len(labels), -1).sum(1)


def mean_scores(rows: EvalPrediction) -> dict[str, float]:
    means = rows.predictions.sum(0, dtype="float64") / rows.label_ids.sum()
    return dict(zip(("loss", "accuracy"), means.tolist(), strict=False))
