"""Turn rows into passes through a model, with little padding, and with the loss and gradients of the padded batch."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening
from transformers.utils import is_flash_attn_2_available

from hf_emonavi.data.batches import (
    Collator,
    Example,
    deal,
    deal_within,
    group_by_length,
    round_up,
    shared_opening,
    trained_tokens,
)
from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.training import chunks
from hf_emonavi.training.losses import Scorer, Targets
from hf_emonavi.training.packing import PACKED, Layout, attending, send

logger = logging.getLogger(__name__)

# What starting one block costs, in Python and in launches, as the product of weights and tokens that takes as long.
BLOCK_COST = {"cpu": 3e7, "cuda": 1e11}
LEAST_PASS_COST = 64  # In tokens: a pass reads all weights.
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Any]
    targets: Targets
    attention: str | None = None  # For packed rows, the implementation that keeps them apart.


def rounds_shapes(device: torch.device) -> bool:
    return device.type != "cpu"


class Passes:
    """Plans and runs the passes for one model. `plain` is for a compiled one: padded rows, and all their logits."""

    def __init__(self, model: Any, collator: Collator, device: torch.device, plain: bool = False) -> None:
        self._model, self._collator, self._device = model, collator, device
        self._config = config = model.config.get_text_config()
        self._head = None if plain or collator.classify else model.get_output_embeddings()
        self._rounded = plain or rounds_shapes(device)
        self.scorer = Scorer(self._head)
        self.finish: chunks.Finish | None = None
        self.attention: str | None = None
        # A mixture of experts balances its load over the tokens of a pass, so it gets the batch whole where that fits.
        self._balances = bool(getattr(config, "output_router_logits", False))
        weights = sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters())
        cost = getattr(config, "num_hidden_layers", 1) * BLOCK_COST.get(device.type, BLOCK_COST["cuda"]) / weights
        self._pass_cost = 1e9 if plain or self._balances else max(LEAST_PASS_COST, cost)
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
        self._window = min((size for size in windows if isinstance(size, int) and size > 0), default=math.inf)
        self._positions = getattr(config, "max_position_embeddings", None) or math.inf

    def try_out(self, wrapped: Any, may_use_flash: bool, sharded: bool) -> None:
        """Find out, on a few tokens, whether the model's logits can be chunked and its rows packed."""
        if self._head is None:
            return
        vocabulary = self._config.vocab_size
        first, other, row = (
            {"input_ids": [(start + 7 * at) % vocabulary for at in range(length)], "labels": [IGNORED] * length}
            for start, length in ((11, 5), (23, 5), (37, 4))
        )

        def logits_of(examples: Sequence[Example], attention: str | None) -> Tensor:
            made = self._pack(examples, attention) if attention else self._pad(examples)
            with attending(self._config, attention):
                return wrapped(**made.inputs).logits

        modes = {module: module.training for module in wrapped.modules()}
        wrapped.eval()
        with torch.no_grad():
            # A sharded engine gathers an adapter on the output layer around each call of it.
            if not (sharded and any(self._head.children())):
                self.finish = chunks.find_finish(lambda: logits_of([row], None), self._head, self._config)
            for attention in self._attentions(may_use_flash):
                alone = logits_of([row], None)[0, :4].float()
                try:
                    packed = logits_of([first, row, other, row], attention)[0].float()
                except (ImportError, RuntimeError, TypeError, ValueError) as error:
                    logger.info("Rows cannot be packed with %s: %s", attention, error)
                    continue
                half = torch.is_autocast_enabled(self._device.type) or self._model.dtype != torch.float32
                unmixed = _distance(packed[5:9], packed[14:18]) <= (1e-2 if half else 1e-5)
                if unmixed and _distance(packed[5:9], alone) <= (1e-1 if half else 1e-3):
                    self.attention = attention
                    break
        for module, mode in modes.items():
            module.training = mode
        self.scorer = Scorer(self._head, self.finish)

    def _attentions(self, may_use_flash: bool) -> list[str]:
        """The ways to pack that are worth a trial. A recurrent or convolutional layer would carry state across rows."""
        kinds = set(getattr(self._config, "layer_types", None) or ())
        only_attends = kinds <= ATTENTION_LAYERS and not getattr(self._model, "_is_stateful", False)
        if self._balances or not only_attends or not getattr(self._model, "_supports_attention_backend", False):
            return []
        chosen = str(self._config._attn_implementation)
        if chosen != "sdpa":
            return [chosen] if "flash" in chosen else []
        flash = may_use_flash and self._device.type == "cuda" and self._model._supports_flash_attn
        return ["flash_attention_2", PACKED] if flash and is_flash_attn_2_available() else [PACKED]

    def plan(self, examples: Sequence[Example], budget: float, count: int | None = None) -> list[list[int]]:
        """The rows of each pass: of `budget` tokens at most, or else in exactly `count` passes."""
        lengths = [len(example["input_ids"]) for example in examples]
        if count is not None:
            return deal(lengths, count, math.ceil(len(lengths) / count))
        if not self._packs(examples):
            return group_by_length(lengths, self._pass_cost, budget)
        shared = shared_opening(examples) if self.attention == PACKED else 0
        return deal_within([length - shared for length in lengths], max(1, budget - shared))

    def build(self, examples: Sequence[Example]) -> Pass:
        return self._pack(examples, self.attention) if self._packs(examples) else self._pad(examples)

    @contextlib.contextmanager
    def running(self, made: Pass, smoothing: float = 0.0) -> Iterator[None]:
        """For the forward and the backward pass."""
        with attending(self._config, made.attention), self.scorer.sparing(made.targets, smoothing):
            yield

    @torch.no_grad()
    def score(self, model: Any, examples: Sequence[Example]) -> Tensor:
        """One pass. For each row its summed loss, with a hit or a miss for a classifier."""
        made = self.build(examples)
        with self.running(made):
            logits = model(**made.inputs).logits
        each = self.scorer.losses(logits, made.targets)[1]
        if self._collator.classify:
            return torch.stack([each, (logits.argmax(-1) == made.targets.ids).float()], 1)
        return torch.stack([part.sum() for part in each.split(list(map(trained_tokens, examples)))])[:, None]

    def _packs(self, examples: Sequence[Example]) -> bool:
        """Our attention has no window, which makes no difference to rows that are within it."""
        longest = max(len(example["input_ids"]) for example in examples)
        return self.attention is not None and (self.attention != PACKED or longest <= self._window)

    def _pad(self, examples: Sequence[Example]) -> Pass:
        longest = max(len(example["input_ids"]) for example in examples)
        # RoBERTa has two positions that are not for tokens.
        batch = self._collator(examples, int(min(round_up(longest, 16), self._positions - 2)) if self._rounded else 0)
        targets = Targets.of(batch.pop("labels"), self._device)
        if not self._collator.classify and not self._balances:
            # No token attends to the padding after it, and a mask would rule out the flash kernel.
            del batch["attention_mask"]
        inputs: dict[str, Any] = {name: send(value, self._device) for name, value in batch.items()}
        return Pass(inputs if self._collator.classify else inputs | {"use_cache": False}, targets)

    def _pack(self, examples: Sequence[Example], attention: str | None) -> Pass:
        shared = shared_opening(examples) if attention == PACKED else 0
        lengths = [len(example["input_ids"]) for example in examples]
        used = sum(lengths) - shared * (len(lengths) - 1)
        spare = round_up(used) - used if self._rounded else 0
        pieces = [{name: examples[0][name][:shared] for name in ("input_ids", "labels")}]
        pieces += [{name: example[name][shared:] for name in ("input_ids", "labels")} for example in examples]
        pieces += [{"input_ids": [self._collator.pad_token_id] * spare, "labels": [IGNORED] * spare}]
        # It takes away the label of each piece's first token, which no row has either.
        flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=attention != PACKED)
        batch = flatten([piece for piece in pieces if piece["input_ids"]])
        targets = Targets.of(batch.pop("labels"), self._device)
        if attention == PACKED:
            batch["packing"] = layout = Layout(lengths, shared, used + spare, self._device)
            batch["position_ids"] = layout.positions()[None]
        inputs = {name: send(value, self._device) if torch.is_tensor(value) else value for name, value in batch.items()}
        return Pass(inputs | {"use_cache": False}, targets, attention)


def _distance(logits: Tensor, expected: Tensor) -> float:
    """Relative to the spread of the logits: adding a constant to a token's changes nothing."""
    logits, expected = (values - values.mean(-1, keepdim=True) for values in (logits, expected))
    return float((logits - expected).norm() / expected.norm())
