"""Generate answers in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, TextStreamer

from hf_emonavi.data.batches import Padding
from hf_emonavi.errors import UserError

BATCH_PROMPTS, BATCH_TOKENS = 16, 8192


@dataclass(frozen=True)
class Decoding:
    """How a trained model is to answer."""

    chat: bool = True
    max_new_tokens: int = 256
    temperature: float = 0.0
    on_text: Callable[[str], None] | None = None  # Takes the answer to a single prompt as it grows.
    max_length: int | None = None  # At which training cut a text that it was to label.


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


def decoded(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], markers: bool = False) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=not markers, clean_up_tokenization_spaces=False))


def position_limit(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30)


def complete(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]], decoding: Decoding
) -> list[str]:
    """The answer to each prompt, up to the first of the model's own stops."""
    limit, causal = position_limit(model), not model.config.is_encoder_decoder
    for prompt in prompts:
        if not 0 < len(prompt) < limit:
            raise UserError(f"The prompt has {len(prompt):,} tokens, and this model takes 1 to {limit - 1:,}.")
    stops = set(np.atleast_1d(model.generation_config.eos_token_id).tolist())
    pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
    settings: dict[str, Any] = {"do_sample": bool(decoding.temperature), "pad_token_id": pad, "use_cache": True}
    settings |= {"temperature": decoding.temperature} if decoding.temperature else {}
    settings |= {"streamer": _Streamer(tokenizer, decoding.on_text), "num_beams": 1} if decoding.on_text else {}
    waiting, found = sorted(range(len(prompts)), key=lambda at: -len(prompts[at])), {}
    while waiting:
        width = len(prompts[waiting[0]])
        most = min(decoding.max_new_tokens, limit - width * causal)
        # A prompt near the model's limit goes alone, as it would cut the answers to shorter ones.
        size = min(BATCH_PROMPTS, max(1, BATCH_TOKENS // width)) if most == decoding.max_new_tokens else 1
        batch, waiting = waiting[:size], waiting[size:]
        inputs = Padding(pad).inputs([prompts[at] for at in batch], left=causal)
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        output = model.generate(**inputs, max_new_tokens=most, **settings)[:, width if causal else 1 :].tolist()
        for at, tokens in zip(batch, output, strict=True):
            found[at] = tokens[: next((end for end, token in enumerate(tokens, 1) if token in stops), None)]
    return [decoded(tokenizer, found[at]) for at in range(len(prompts))]
