"""Rows laid end to end in one sequence, and an attention that keeps them apart with no special kernel.

A block-diagonal mask would cost the square of the whole length, and rule out the flash kernel of SDPA.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_emonavi.data.batches import round_up

PACKED = "emonavi_packed"
BLOCK = 128  # On a CPU, queries attend this many at a time, which skips most of the masked half.
LONGEST_IN_BLOCKS = 2048  # Blocks keep their probabilities for the backward pass, and those grow with the square.


def send(values: Any, device: torch.device) -> Tensor:
    """Put numbers on the device without waiting for it."""
    return torch.as_tensor(values).to(device, non_blocking=True)


class Layout:
    """Where the rows stand in a sequence of `size` tokens: their `shared` opening once, then the rest of each."""

    def __init__(self, lengths: Sequence[int], shared: int, size: int, device: torch.device) -> None:
        self.shared, self.size, self.device = shared, size, device
        self.rests = [length - shared for length in lengths]
        self.starts = list(itertools.accumulate(self.rests, initial=shared))
        self.in_blocks = device.type == "cpu" and max(lengths) <= LONGEST_IN_BLOCKS
        self.causal_mask = functools.cache(_causal_mask)  # Every layer asks for the same ones.

    def positions(self) -> Tensor:
        rests = (torch.arange(self.shared, self.shared + rest) for rest in self.rests)
        return torch.cat(
            [torch.arange(self.shared), *rests, torch.zeros(self.size - self.starts[-1], dtype=torch.long)]
        )

    @functools.cached_property
    def grid(self) -> tuple[Tensor, Tensor]:
        """For each cell of a right-padded batch, its token in the sequence; and for each token, its cell."""
        width = round_up(self.shared + max(self.rests), BLOCK)
        # Padding repeats any tokens: it comes last, so nothing that counts attends to it.
        tokens = torch.arange(len(self.rests) * width).remainder(self.size).view(-1, width)
        tokens[:, : self.shared] = torch.arange(self.shared)
        cells = torch.arange(self.size).remainder(tokens.numel())
        for row, (start, rest) in enumerate(zip(self.starts, self.rests, strict=False)):
            tokens[row, self.shared : self.shared + rest] = torch.arange(start, start + rest)
            cells[start : start + rest] = row * width + self.shared + torch.arange(rest)
        return send(tokens, self.device), send(cells, self.device)


@contextlib.contextmanager
def attending(config: Any, implementation: str | None) -> Iterator[None]:
    """Have a model use this attention, if any is named. A backward pass that recomputes must run inside too."""
    before = config._attn_implementation
    config._attn_implementation = {"": implementation or before}
    try:
        yield
    finally:
        config._attn_implementation = {"": before}


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, packing: Layout | None = None, **settings: Any
) -> tuple[Tensor, None]:
    """Takes batch, head, token, feature, and gives batch, token, head, feature, as Transformers' own functions do."""
    if packing is None:  # The model does not pass its keywords on. The trial in `forward.py` then sees rows mix.
        return sdpa_attention_forward(module, query, key, value, None, **settings)
    if packing.in_blocks:
        scale = settings.get("scaling") or query.shape[-1] ** -0.5
        return _in_blocks(query[0], key[0], value[0], packing, scale, settings.get("dropout", 0.0))[None], None
    tokens, cells = packing.grid
    padded = (
        states[0].transpose(0, 1).index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
        for states in (query, key, value)
    )
    output, _ = sdpa_attention_forward(module, *padded, None, **settings)
    return output.flatten(0, 1).index_select(0, cells)[None], None


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, dropout: float) -> Tensor:
    """Plain matrix products. On a CPU in bf16 they take a third to a half of the time of torch's fused kernel."""
    sizes = [layout.shared, *layout.rests, layout.size - layout.starts[-1]]
    # The softmax is the same without the keys' mean, and scores near 0 lose less to rounding.
    key = key - key.detach().mean(1, keepdim=True)
    # Under autocast, a rotary embedding may have left the queries and keys in a wider type than the values.
    queries, keys, values = (states.to(value.dtype).split(sizes, 1) for states in (query, key, value))
    outputs = []
    for at, (own, seen, carried) in enumerate(zip(queries, keys, values, strict=True)):
        if not sizes[at]:
            continue
        if at and layout.shared:
            seen, carried = torch.cat([keys[0], seen], 1), torch.cat([values[0], carried], 1)
        end = seen.shape[1] - sizes[at]
        for block in own.split(BLOCK, 1):
            heads, count, _ = block.shape
            end += count
            mask = layout.causal_mask(count, end, heads // len(seen), block.dtype)
            grouped = block.reshape(len(seen), -1, block.shape[-1])  # The heads that share a key share a product.
            weights = torch.baddbmm(mask, grouped, seen[:, :end].transpose(1, 2), alpha=scale).softmax(-1)
            output = functional.dropout(weights, dropout) @ carried[:, :end]
            outputs.append(output.view(heads, count, -1).transpose(0, 1))
    return torch.cat(outputs)


def _causal_mask(count: int, end: int, repeats: int, dtype: torch.dtype) -> Tensor:
    return torch.full((count, end), -torch.inf, dtype=dtype).triu_(end - count + 1).repeat(repeats, 1)


AttentionInterface.register(PACKED, packed_attention)
