"""Turn rows into the examples of a task that has columns of its own, and account for those cut or left out."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value

from hf_emonavi.data.digests import code_digest, digest, digest_files
from hf_emonavi.data.reading import NOTHING_TO_TRAIN
from hf_emonavi.data.rows import Row, kind_of_row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import column, take
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

TOKENS = List(Value("int32"))
COMMON = {"input_ids": TOKENS, "labels": TOKENS, "length": Value("int32"), "group": Value("int64")}


def encode_rows(
    source: Source, encode: Callable[[Row], dict[str, Any]], columns: dict[str, Any], settings: list[Any]
) -> Dataset:
    """`encode` gives a row's columns and any `remark` on it; or a remark alone, to leave it out.

    `settings` are all that the examples depend on, besides the rows.
    """
    features = Features(COMMON | columns | {"remark": Value("string")})

    def encode_row(row: str, where: str) -> dict[str, Any]:
        parsed = json.loads(row)
        try:
            example = encode(parsed) if kind_of_row(parsed) else {"remark": "left out, as a part of the row is empty"}
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        return dict.fromkeys(features) | {"length": 0, "remark": ""} | example

    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
    encoded = source.rows.map(
        encode_row,
        input_columns=["row", "where"],
        remove_columns=source.rows.column_names,
        features=features,
        new_fingerprint=digest([source.rows._fingerprint, code_digest(), code, *settings]),
        desc="Tokenizing",
    )
    counts = encoded.data.column("remark").value_counts().to_pylist()
    remarks = [f"{entry['counts']:,} {entry['values']}" for entry in counts if entry["values"]]
    usable = np.flatnonzero(column(encoded, "length"))
    if not len(usable):
        raise UserError(
            f"{source.name}: {'nothing to train on: ' + '; '.join(remarks) if remarks else NOTHING_TO_TRAIN}"
        )
    logger.info("%s: %s.", source.name, "; ".join([f"{len(encoded):,} rows", *remarks]))
    return take(encoded.remove_columns("remark"), usable)


def group_of(*texts: str) -> int:
    """The same for prompts that differ only in letter case or spacing."""
    return int(digest([" ".join(texts).casefold().split()]), 16) >> 1


def tokens_within(tokenizer: Any, max_length: int, **texts: str | None) -> tuple[Any, bool]:
    """The tokenizer's output, cut so as to keep its closing token, and whether it was cut."""
    encoded = tokenizer(**texts, verbose=False)
    if len(encoded["input_ids"]) <= max_length:
        return encoded, False
    encoded = tokenizer(**texts, truncation=True, max_length=max_length)
    tokenizer.backend_tokenizer.no_truncation()  # It would be saved with the tokenizer.
    return encoded, True
