"""Generate answers in batches, and compare them with held-out replies."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase, TextStreamer

from hf_emonavi.errors import UserError
from hf_emonavi.tasks.task import Decoding, Findings, inputs_of

BATCH_PROMPTS, BATCH_TOKENS = 16, 8192
SHORT_REPLY = 24  # Tokens. A longer reply has too many right wordings for an exact match to mean much.
SAMPLES, SAMPLE_TOKENS, SHOWN_CHARS = 3, 64, 600
_CALL_MARKER = re.compile(r"<\|?tool[_▁]calls?|\[TOOL_CALLS\]|<function=|to=functions\.|<\|python_tag\|>")


class Exchange(NamedTuple):
    """A prompt as inference gives it, and the reply that the data has."""

    prompt: list[int]
    reply: list[int]


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


def decoded(tokenizer: PreTrainedTokenizerBase, tokens: list[int], markers: bool = False) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=not markers, clean_up_tokenization_spaces=False))


def position_limit(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30)


def complete(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[list[int]], decoding: Decoding
) -> list[list[int]]:
    """The new tokens for each prompt, up to the first of the model's own stops and with it."""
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
        inputs = inputs_of([prompts[at] for at in batch], pad, model, left=causal)
        output = model.generate(**inputs, max_new_tokens=most, **settings)[:, width if causal else 1 :].tolist()
        for at, tokens in zip(batch, output, strict=True):
            found[at] = tokens[: next((end for end, token in enumerate(tokens, 1) if token in stops), None)]
    return [found[at] for at in range(len(prompts))]


def calls_in(text: str) -> list[Any]:
    """The tool calls that are written as JSON, as names with their arguments."""
    calls, decoder, end = [], json.JSONDecoder(), 0
    for start in (match.start() for match in re.finditer(r"\{", text)):
        if start < end:
            continue
        with contextlib.suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            value = value["function"] if isinstance(value.get("function"), dict) else value
            if "name" in value and (keys := value.keys() & {"arguments", "parameters"}):
                arguments = value[min(keys)]
                calls.append([value["name"], json.loads(arguments) if isinstance(arguments, str) else arguments])
    return calls


def same_calls(answer: str, wanted: str) -> bool:
    """JSON is compared by value. A template's own notation must be the same but for spacing."""
    return calls_in(answer) == calls if (calls := calls_in(wanted)) else answer.split() == wanted.split()


def spread(items: Sequence[Any], most: int) -> list[Any]:
    return [items[at * len(items) // min(most, len(items))] for at in range(min(most, len(items)))]


def judge_replies(
    model: Any, tokenizer: PreTrainedTokenizerBase, exchanges: Sequence[Exchange], answers: int, exact: bool = True
) -> Findings:
    """Score up to `answers` short replies and tool calls, and keep a few answers of any kind to read."""

    def text(tokens: list[int], markers: bool = False) -> str:
        return decoded(tokenizer, tokens, markers).strip()

    def is_call(exchange: Exchange) -> bool:
        return bool(_CALL_MARKER.search(text(exchange.reply, markers=True)) or calls_in(text(exchange.reply)))

    def answered(chosen: Sequence[Exchange], most: int) -> list[str]:
        return list(
            map(text, complete(model, tokenizer, [one.prompt for one in chosen], Decoding(max_new_tokens=most)))
        )

    kinds = [is_call(exchange) for exchange in exchanges] if exact else []
    calls = [exchange for exchange, call in zip(exchanges, kinds, strict=False) if call]
    short = [one for one, call in zip(exchanges, kinds, strict=False) if not call and len(one.reply) <= SHORT_REPLY]
    scored = {"right_tool_calls": (calls, same_calls)} if calls else {"exact_match": (short, str.__eq__)}
    found, shown = Findings(), []
    for name, (candidates, same) in scored.items():
        if answers and candidates and (calls or 2 * len(short) >= len(exchanges)):
            chosen = spread(candidates, answers)
            longest = max(len(one.reply) for one in chosen)
            given = answered(chosen, longest + longest // 4 + 8)
            hits = [same(answer, text(one.reply)) for answer, one in zip(given, chosen, strict=True)]
            found.scores[name], found.counts[name] = sum(hits) / len(hits), len(hits)
            shown = spread(list(zip(chosen, given, strict=True)), SAMPLES)
    if not shown and (chosen := spread(exchanges, min(SAMPLES, answers))):
        longest = max(len(one.reply) for one in chosen)
        shown = list(zip(chosen, answered(chosen, min(SAMPLE_TOKENS, 2 * longest)), strict=True))
    for one, answer in shown:
        prompt, wanted = text(one.prompt), text(one.reply)
        prompt = prompt if len(prompt) <= SHOWN_CHARS else f"…{prompt[-SHOWN_CHARS:]}"
        wanted = wanted if len(wanted) <= SHOWN_CHARS else f"{wanted[:SHOWN_CHARS]}…"
        found.samples.append({"prompt": prompt, "wanted": wanted, "answer": answer})
    return found
