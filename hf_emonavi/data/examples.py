"""Encode all rows of a source into a cached `Dataset`, and account for every row that is cut, damaged or left out."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from numpy.typing import NDArray

from hf_emonavi.data.digests import code_digest, digest
from hf_emonavi.data.rows import Row, kind_of_row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Encoder, Example, tokenizer_digest
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

TOKENS = List(Value("int32"))
EMPTY = "the prompt, response, text or label is empty"
MOST_UNKNOWN = 0.05  # The share of tokens that the tokenizer may lose.
# The columns of every task's examples, with their defaults. A task may add its own.
COLUMNS: dict[str, tuple[Any, Any]] = {
    "input_ids": (TOKENS, []),
    "labels": (TOKENS, []),
    "length": (Value("int32"), 0),  # The tokens that go through the model; by default, those of input_ids.
    "group": (Value("int64"), 0),  # Equal for examples with the same prompt, which are held out together.
    "stratum": (Value("int32"), 0),  # Each is held out in proportion.
    "asked": (List(Value("string")), []),  # What each answer is to, as a report shows it.
    "row": (Value("int64"), 0),  # The place of its row in the source.
}
# These are only counted. In place of an example, a task may give "skipped", with the reason.
ACCOUNTS: dict[str, tuple[Any, Any]] = {
    "remark": (Value("string"), ""),
    "needs": (Value("int32"), 0),  # The max_length that would keep all of the row.
    "unknown": (Value("int32"), 0),
}


def column(examples: Dataset, name: str) -> NDArray[Any]:
    """A column of numbers, with no Python object per example."""
    whole = examples.data.column(name).to_numpy()
    return whole if examples._indices is None else whole[examples._indices.column(0).to_numpy()]


def take(examples: Dataset, indices: Any) -> Dataset:
    """The examples at these indices."""
    return examples.select(indices, keep_in_memory=True)


def encode_source(
    source: Source, encoder: Encoder, encode: Callable[[Row], Sequence[Example]], columns: dict[str, Any], key: Any
) -> Dataset:
    """`columns` are the task's own. `key` is all that `encode` depends on, besides the rows and the encoder."""
    defaults = {name: default for name, (_, default) in (COLUMNS | ACCOUNTS).items()} | dict.fromkeys(columns)
    features = Features({name: kind for name, (kind, _) in (COLUMNS | ACCOUNTS).items()} | columns)

    def encode_batch(rows: list[str], places: list[str], numbers: list[int]) -> dict[str, list[Any]]:
        examples: list[Example] = []
        for row, where, number in zip(map(json.loads, rows), places, numbers, strict=True):
            try:
                made = (kind_of_row(row) and encode(row)) or [{"skipped": row.get("skipped", EMPTY)}]
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            examples += [defaults | _accounts(example, encoder) | example | {"row": number} for example in made]
        return {name: [example[name] for example in examples] for name in features}

    settings = [tokenizer_digest(encoder.tokenizer), encoder.max_length, encoder.last_turn_only, key]
    encoded = source.rows.map(
        encode_batch,
        input_columns=["row", "where"],
        with_indices=True,
        batched=True,
        batch_size=100,
        remove_columns=source.rows.column_names,
        features=features,
        new_fingerprint=digest([source.rows._fingerprint, code_digest(), *settings]),
        desc="Tokenizing",
    )
    usable, summary = np.flatnonzero(column(encoded, "length")), _summary(encoded, encoder)
    if not len(usable):
        raise UserError(f"{source.name}: nothing to train on: {summary}.")
    _check_unknown_tokens(encoded, source, encoder)
    logger.info("%s: %s.", source.name, summary)
    return take(encoded.remove_columns(list(ACCOUNTS)), usable)


def _accounts(example: Example, encoder: Encoder) -> dict[str, Any]:
    if not example.get("input_ids"):
        return {"remark": f"left out, as {example.get('skipped', EMPTY)}"}
    tokenizer, ids = encoder.tokenizer, example["input_ids"]
    unknown = tokenizer.unk_token_id  # Some tokenizers lose nothing, and give that name to their EOS.
    loses = unknown not in (None, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
    return {
        "length": len(ids),
        "remark": f"cut at {encoder.limit}" * (example.get("needs", 0) > encoder.max_length),
        "unknown": ids.count(unknown) if loses else 0,
    }


def _summary(encoded: Dataset, encoder: Encoder) -> str:
    firsts = np.unique(column(encoded, "row"), return_index=True)[1]
    remarks = Counter(filter(None, encoded.data.column("remark").take(firsts).to_pylist()))
    parts = [f"{len(firsts):,} rows", *(f"{count:,} {remark}" for remark, count in sorted(remarks.items()))]
    if (needs := column(encoded, "needs").max()) > encoder.max_length:
        parts.append(f"--max_length {needs} would keep every row whole")
    if len(encoded) > len(firsts) and not any(remark.startswith("split") for remark in remarks):
        count = np.count_nonzero(column(encoded, "length"))
        parts.append(f"{count:,} sequences, as the template renders a reply differently once it is history")
    return "; ".join(parts)


def _check_unknown_tokens(encoded: Dataset, source: Source, encoder: Encoder) -> None:
    unknown = column(encoded, "unknown")
    if not unknown.any():
        return
    worst, share = encoded[int(unknown.argmax())], unknown.sum() / column(encoded, "length").sum()
    said = (
        f"{source.name}: the tokenizer has no token for {share:.1%} of the text, in {np.count_nonzero(unknown):,} "
        f"rows, and puts {encoder.tokenizer.unk_token} there. The most is at {source.rows[worst['row']]['where']}."
    )
    if share > MOST_UNKNOWN:
        raise UserError(f"{said} Choose a model that knows these characters, such as a multilingual one.")
    logger.warning("%s", said)
