"""Rows as a model's inputs. Chats get the tokens and labels that the recipes give them, by code of their own."""

from __future__ import annotations

from typing import Any

from benchmarks.quality.cases import Case
from benchmarks.quality.corpora import Row

Example = dict[str, Any]

IGNORED = -100
UNRELATED_LENGTH = 64  # tokens
MASK_EVERY = 7  # tokens, near the 15% of T5's pre-training


def messages(turns: Row) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


def _chat(turns: Row, tokenizer: Any, max_length: int) -> Example:
    def render(count: int) -> str:
        if not tokenizer.chat_template:
            return "".join(text + ("\n", tokenizer.eos_token)[at % 2] for at, text in enumerate(turns[:count]))
        return tokenizer.apply_chat_template(messages(turns[:count]), tokenize=False, add_generation_prompt=count % 2)

    spans = [range(len(render(at)), len(render(at + 1).rstrip())) for at in range(1, len(turns), 2)]
    encoded = tokenizer(render(len(turns)).rstrip(), add_special_tokens=False, return_offsets_mapping=True)
    ids = encoded["input_ids"][:max_length]
    trained = (any(end - 1 in span for span in spans) for _, end in encoded["offset_mapping"])
    return {"input_ids": ids, "labels": [token if on else IGNORED for token, on in zip(ids, trained, strict=False)]}


def encode(row: Row, case: Case, tokenizer: Any, names: list[str]) -> list[Example]:
    """One example, or two for a pair. `names` are those of the classes or tags."""
    source, target = row[:2]
    if case.task == "chat":
        return [_chat(row, tokenizer, case.max_length)]
    if case.task == "preference":
        return [_chat((source, reply), tokenizer, case.max_length) for reply in row[1:]]
    cut = {"truncation": True, "max_length": case.max_length}
    encoded = tokenizer(source, is_split_into_words=case.task == "entities", **cut)
    if case.task == "entities":
        words = encoded.word_ids()
        firsts = (None if word == before else word for before, word in zip([None, *words], words, strict=False))
        target = [IGNORED if word is None else names.index(target[word]) for word in firsts]
    elif case.task == "seq2seq":
        target = tokenizer(target, **cut)["input_ids"]
    elif case.task == "classes":
        target = names.index(target)
    return [{"input_ids": encoded["input_ids"], "labels": target}]


def pretraining_example(text: str, case: Case, tokenizer: Any) -> Example:
    """A text posed as a language model's own pre-training task."""
    ids = tokenizer(text, truncation=True, max_length=UNRELATED_LENGTH)["input_ids"]
    if case.task != "seq2seq":
        return {"input_ids": ids, "labels": ids}
    labels = []
    for number, at in enumerate(range(MASK_EVERY // 2, len(ids) - 1, MASK_EVERY)):
        sentinel = tokenizer.convert_tokens_to_ids(f"<extra_id_{number}>")
        labels += [sentinel, ids[at]]
        ids[at] = sentinel
    return {"input_ids": ids, "labels": labels}
