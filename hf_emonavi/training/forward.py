"""Take rows through a model with little padding, and with the loss and gradients of the padded batch."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening
from transformers.utils import is_flash_attn_2_available

from hf_emonavi.data.batches import Padding, deal_within, group_by_length, round_up, shared_opening, trained_tokens
from hf_emonavi.data.tokens import IGNORED, Example
from hf_emonavi.training import chunks
from hf_emonavi.training.losses import NextTokenLoss, Targets
from hf_emonavi.training.packing import PACKED, Layout, attending, send

logger = logging.getLogger(__name__)

# What starting one block costs, in Python and in launches, as the product of weights and tokens that takes as long.
BLOCK_COST = {"cpu": 3e7, "cuda": 1e11}
LEAST_OVERHEAD = 64  # Of a micro-batch, in tokens: it reads all weights.
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def rounds_shapes(device: torch.device) -> bool:
    return device.type != "cpu"


class Forward:
    """What a task runs its model with. A `compiled` model gets padded rows, and computes all their logits."""

    def __init__(self, model: Any, pad: int, device: torch.device, compiled: bool = False) -> None:
        self.model, self.device, self.smoothing = model, device, 0.0
        self._config = config = model.config.get_text_config()
        writes = model.can_generate() and not model.config.is_encoder_decoder
        self._head = model.get_output_embeddings() if writes and not compiled else None
        self._rounded = compiled or rounds_shapes(device)
        positions = (getattr(config, "max_position_embeddings", None) or math.inf) - 2  # RoBERTa has two of its own.
        self.pad = Padding(pad, positions if self._rounded else 0)
        self.transform: chunks.LogitTransform | None = None
        self.attention: str | None = None  # The implementation that keeps packed rows apart, if the model takes one.
        # A mixture of experts balances its load over a micro-batch, so it gets the batch whole where that fits.
        self._balances = bool(getattr(config, "output_router_logits", False))
        weights = sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters())
        cost = getattr(config, "num_hidden_layers", 1) * BLOCK_COST.get(device.type, BLOCK_COST["cuda"]) / weights
        self._overhead = 1e9 if compiled or self._balances else max(LEAST_OVERHEAD, cost)
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
        self._window = min((size for size in windows if isinstance(size, int) and size > 0), default=math.inf)

    @contextlib.contextmanager
    def through(self, wrapped: Any, smoothing: float = 0.0) -> Iterator[None]:
        """For one micro-batch's forward and backward pass. `wrapped` is the model, or an engine's wrapper of it."""
        self._wrapped, self.smoothing = wrapped, smoothing
        with contextlib.ExitStack() as self._until_backward:
            yield

    def send(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {name: send(value, self.device) if torch.is_tensor(value) else value for name, value in batch.items()}

    def logits(self, inputs: Mapping[str, Any]) -> Tensor:
        """Of any padded batch."""
        logits: Tensor = self._wrapped(**inputs).logits.float()
        return logits

    def next_tokens(self, sequences: Sequence[Example], only_summed: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """The loss of each sequence's labelled tokens, and outside training whether each of those is the likeliest.

        With `only_summed`, the losses go into the gradient with one weight, so their logits can come in chunks.
        """
        attention = self.attention if self._packs(max(len(one["input_ids"]) for one in sequences)) else None
        inputs, labels = self.inputs(sequences, attention)
        targets = Targets.of(labels, list(map(trained_tokens, sequences)), self.device)
        chunked = only_summed or not torch.is_grad_enabled()
        loss = NextTokenLoss(self._head, self.transform if chunked else None, targets, self.smoothing)
        self._until_backward.enter_context(attending(self._config, attention))
        with loss.sparing():
            outputs = self._wrapped(**inputs)
        losses, likeliest = loss(outputs.logits)
        if only_summed and torch.is_grad_enabled() and getattr(outputs, "aux_loss", None) is not None:
            losses = losses + len(targets.ids) / len(losses) * _balancing_weight(self.model) * outputs.aux_loss
        return losses, likeliest

    def plan(self, examples: Sequence[Example], budget: float) -> list[list[int]]:
        """The rows of each micro-batch, which has `budget` tokens at most or else one row."""
        lengths = [example["length"] for example in examples]
        if not self._packs(max(lengths)):
            return group_by_length(lengths, self._overhead, budget)
        shared = shared_opening(examples) if self.attention == PACKED else 0
        return deal_within([length - shared for length in lengths], max(1, budget - shared))

    def _packs(self, longest: int) -> bool:
        """Our attention has no window, which makes no difference to rows that are within it."""
        return self.attention is not None and (self.attention != PACKED or longest <= self._window)

    def inputs(self, sequences: Sequence[Example], attention: str | None) -> tuple[dict[str, Any], Tensor]:
        """A language model's inputs and labels: packed for this attention, or with none padded."""
        batch = self._packed(sequences, attention) if attention else self._padded(sequences)
        labels = batch.pop("labels")
        return self.send(batch) | {"use_cache": False}, labels

    def _padded(self, sequences: Sequence[Example]) -> dict[str, Any]:
        batch = self.pad.inputs([one["input_ids"] for one in sequences])
        if not self._balances:  # No token attends to the padding after it, and a mask would rule out the flash kernel.
            del batch["attention_mask"]
        return batch | {"labels": self.pad([one["labels"] for one in sequences], IGNORED)}

    def _packed(self, sequences: Sequence[Example], attention: str) -> dict[str, Any]:
        shared = shared_opening(sequences) if attention == PACKED else 0
        lengths = [len(one["input_ids"]) for one in sequences]
        used = sum(lengths) - shared * (len(lengths) - 1)
        spare = round_up(used) - used if self._rounded else 0
        pieces = [{name: sequences[0][name][:shared] for name in ("input_ids", "labels")}]
        pieces += [{name: one[name][shared:] for name in ("input_ids", "labels")} for one in sequences]
        pieces += [{"input_ids": [self.pad.token] * spare, "labels": [IGNORED] * spare}]
        # It takes away the label of each piece's first token, which no row has either.
        flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=attention != PACKED)
        batch = dict(flatten([piece for piece in pieces if piece["input_ids"]]))
        if attention == PACKED:
            batch["packing"] = layout = Layout(lengths, shared, used + spare, self.device)
            batch["position_ids"] = layout.positions()[None]
        return batch

    def try_out(self, may_use_flash: bool, sharded: bool) -> None:
        """Find out, on a few tokens, whether a language model's logits can be chunked and its rows packed."""
        if self._head is None:
            return
        vocabulary = self._config.vocab_size
        first, other, row = (
            {"input_ids": [(start + 7 * at) % vocabulary for at in range(length)], "labels": [IGNORED] * length}
            for start, length in ((11, 5), (23, 5), (37, 4))
        )

        def logits_of(sequences: Sequence[Example], attention: str | None) -> Tensor:
            with attending(self._config, attention):
                return self.model(**self.inputs(sequences, attention)[0]).logits

        self.model.eval()
        with torch.no_grad():
            # A sharded engine gathers an adapter on the output layer around each call of it.
            if not (sharded and any(self._head.children())):
                self.transform = chunks.find_transform(lambda: logits_of([row], None), self._head, self._config)
            for attention in self._attentions(may_use_flash):
                alone = logits_of([row], None)[0, :4].float()
                try:
                    packed = logits_of([first, row, other, row], attention)[0].float()
                except (ImportError, RuntimeError, TypeError, ValueError) as error:
                    logger.info("Rows cannot be packed with %s: %s", attention, error)
                    continue
                half = torch.is_autocast_enabled(self.device.type) or self.model.dtype != torch.float32
                unmixed = _distance(packed[5:9], packed[14:18]) <= (1e-2 if half else 1e-5)
                if unmixed and _distance(packed[5:9], alone) <= (1e-1 if half else 1e-3):
                    self.attention = attention
                    break

    def _attentions(self, may_use_flash: bool) -> list[str]:
        """The ways to pack that are worth a trial. A recurrent or convolutional layer would carry state across rows."""
        kinds = set(getattr(self._config, "layer_types", None) or ())
        only_attends = kinds <= ATTENTION_LAYERS and not getattr(self.model, "_is_stateful", False)
        if self._balances or not only_attends or not getattr(self.model, "_supports_attention_backend", False):
            return []
        chosen = str(self._config._attn_implementation)
        if chosen != "sdpa":
            return [chosen] if "flash" in chosen else []
        flash = may_use_flash and self.device.type == "cuda" and self.model._supports_flash_attn
        return ["flash_attention_2", PACKED] if flash and is_flash_attn_2_available() else [PACKED]


def _distance(logits: Tensor, expected: Tensor) -> float:
    """Relative to the spread of the logits: adding a constant to a token's changes nothing."""
    logits, expected = (values - values.mean(-1, keepdim=True) for values in (logits, expected))
    return float((logits - expected).norm() / expected.norm())


def _balancing_weight(model: Any) -> float:
    """What a mixture of experts multiplies its extra loss by."""
    owners, names = (model, model.config.get_text_config()), ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0.0)
