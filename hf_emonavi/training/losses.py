"""A causal language model's loss, with logits only for the tokens that carry one."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.training import chunks
from hf_emonavi.training.packing import send


@dataclass(frozen=True)
class Targets:
    """What a micro-batch is to predict. It is worked out on the host, since finding labels on a device waits for it."""

    shape: tuple[int, ...]  # That of the labels.
    counts: list[int]  # The labels of each sequence.
    places: Tensor  # The outputs that predict something, counted through all rows.
    ids: Tensor
    owners: Tensor  # The sequence of each.

    @classmethod
    def of(cls, labels: Tensor, counts: Sequence[int], device: torch.device) -> "Targets":
        wanted = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        places = (wanted != IGNORED).nonzero()[:, 0]
        parts = places, wanted[places], torch.repeat_interleave(torch.tensor(counts))
        return cls(tuple(labels.shape), list(counts), *(send(part, device) for part in parts))


class NextTokenLoss:
    """For one micro-batch. `head` is the output layer, and `transform` what the model does to that layer's numbers.

    With a transform, the logits come in chunks and the losses have only the gradient of their sum.
    """

    def __init__(self, head: Any, transform: chunks.LogitTransform | None, targets: Targets, smoothing: float) -> None:
        self._head, self._transform, self._targets, self._smoothing = head, transform, targets, smoothing
        self._selected = False
        self._chunked: tuple[Tensor, Tensor | None] | None = None

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """Within this, the output layer gets only the positions with a loss."""
        if (head := self._head) is None:
            yield
            return
        stock, own, targets = head.forward, vars(head).get("forward"), self._targets

        # This runs inside the layer's call, where a sharding engine has gathered its weights.
        def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if hidden.shape[:-1] != targets.shape:
                return stock(hidden, *args, **kwargs)
            self._selected, hidden = True, hidden.flatten(0, -2).index_select(0, targets.places)
            if self._transform is None or not len(hidden):
                return stock(hidden[None], *args, **kwargs)
            zero, each, hits = chunks.token_losses(stock, head, self._transform, hidden, targets.ids, self._smoothing)
            self._chunked = each, hits
            return zero

        head.forward = forward
        try:
            yield
        finally:
            del head.forward
            if own is not None:
                head.forward = own

    def __call__(self, logits: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Each sequence's summed loss, and outside training whether each of its labelled tokens is the likeliest."""
        targets, losses = self._targets, logits.new_zeros(len(self._targets.counts), dtype=torch.float32)
        if self._chunked is not None:
            each, hits = self._chunked
            losses = torch.cat([logits.float().sum()[None], losses[1:]])  # A zero, which carries the gradient.
        else:
            logits = logits.flatten(0, -2)
            logits = (logits if self._selected else logits.index_select(0, targets.places)).float()
            each = functional.cross_entropy(logits, targets.ids, reduction="none", label_smoothing=self._smoothing)
            hits = None if torch.is_grad_enabled() else logits.argmax(-1) == targets.ids
        return losses.index_add(0, targets.owners, each), () if hits is None else hits.cpu().split(targets.counts)
