"""Data that a caller holds in memory. It is written to the cache of `datasets`, and then read as any file is."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets
import pandas

from hf_emonavi.data.digests import digest_files
from hf_emonavi.errors import UserError


def as_files(data: Any, flag: str) -> list[str] | None:
    if data is None or isinstance(data, str | os.PathLike):
        return [os.fspath(data)] if data else None
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return list(map(os.fspath, data))
    cache = Path(datasets.config.HF_DATASETS_CACHE, "emonavi")
    cache.mkdir(parents=True, exist_ok=True)
    name = "data" if flag == "train_file" else "held-out"
    partial = Path(tempfile.mkdtemp(dir=cache))
    try:
        if isinstance(data, datasets.Dataset | datasets.DatasetDict):
            data.save_to_disk(str(partial / name))  # Which keeps the names of its classes, and its splits.
        else:
            _write_rows(data, partial / (name := f"{name}.jsonl"))
        # Named by its content, so that the same rows are stored, and tokenized, once.
        folder = cache / f"{name}-{digest_files(sorted(path for path in partial.rglob('*') if path.is_file()))}"
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return [str(folder / name)]


def _write_rows(rows: Any, path: Path) -> None:
    if isinstance(rows, pandas.DataFrame):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, Mapping | datasets.IterableDataset) or not isinstance(rows, Iterable):
        raise UserError(
            f"The data must be paths, a list of dicts, a Dataset or a DataFrame; got {type(rows).__name__}."
        )
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} of the data is a {type(row).__name__}, and each must be a dict.")
            try:
                file.write(json.dumps(dict(row), default=_plain) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"Row {number} of the data: {error}") from None


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, and dates, as a DataFrame holds them."""
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict.")
