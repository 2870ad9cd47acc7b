"""The losses of the recipes. A step's is the mean over its supervised tokens, or its rows for a classifier."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import EvalPrediction

from hf_emonavi.data.tokens import IGNORED


def _targets(labels: Tensor) -> Tensor:
    """What each position is to predict."""
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


@contextlib.contextmanager
def supervised_logits_only(head: nn.Module | None, labels: Tensor) -> Iterator[None]:
    """Give a language model's output layer only the positions that carry a loss, as one row."""
    if head is None or labels.ndim == 1:
        yield
        return
    wanted = _targets(labels) != IGNORED

    def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        fits = inputs and inputs[0].shape[:-1] == wanted.shape
        return (inputs[0][wanted][None], *inputs[1:]) if fits else inputs

    with head.register_forward_pre_hook(select):
        yield


def row_losses(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Each row's summed loss: of its class, or of predicting each next label."""
    if labels.ndim == 1:
        return functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
    targets = _targets(labels)
    wanted = targets != IGNORED
    logits = logits[wanted] if logits.shape[:-1] == wanted.shape else logits.squeeze(0)
    losses = functional.cross_entropy(logits.float(), targets[wanted], reduction="none", label_smoothing=smoothing)
    return losses.new_zeros(wanted.shape).masked_scatter(wanted, losses).sum(1)


def share_of_step(outputs: Any, labels: Tensor, num_items_in_batch: Any, smoothing: float) -> Tensor:
    """Divides by the labels of the whole step, which some models' own losses do not."""
    return row_losses(outputs.logits, labels, smoothing).sum() / num_items_in_batch


def row_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each row its summed loss, with a hit or a miss for a classifier, and its number of labels."""
    hits = [(logits.argmax(-1) == labels).float()] if labels.ndim == 1 else []
    return torch.stack([row_losses(logits, labels), *hits], 1), (labels != IGNORED).view(len(labels), -1).sum(1)


def mean_scores(rows: EvalPrediction) -> dict[str, float]:
    means = rows.predictions.sum(0, dtype="float64") / rows.label_ids.sum()
    return dict(zip(("loss", "accuracy"), means.tolist(), strict=False))
