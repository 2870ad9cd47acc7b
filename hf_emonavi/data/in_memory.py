"""Data that a caller holds in memory. It is written to the cache of `datasets`, and then read as any file is."""

import decimal
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy
import pandas

from hf_emonavi.data.digests import digest_files
from hf_emonavi.data.records import check_names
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
            if isinstance(data, datasets.DatasetDict):
                data = datasets.DatasetDict({key: split for key, split in data.items() if len(split)})
            if not len(data):
                raise UserError(f"The {'data' if name == 'data' else 'held-out data'} has no rows.")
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
        check_names(names := list(map(str, rows.columns)), "The DataFrame")
        columns = [_cells(column) for _, column in rows.items()]
        rows = (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))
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


def _cells(column: Any) -> Iterator[Any]:
    """A float32 stays one, since as a Python float 19.99 would be 19.989999771118164."""
    narrow = column.dtype.kind == "f" and column.dtype.itemsize < 8
    cells = column.to_numpy(f"f{column.dtype.itemsize}", na_value=numpy.nan) if narrow else column.astype(object)
    return (None if missing else cell for cell, missing in zip(cells, column.isna(), strict=True))


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, decimals and dates, as a DataFrame holds them."""
    if isinstance(value, numpy.ndarray | numpy.floating) and value.dtype.kind == "f":
        return value.astype(str).astype(float).tolist()
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict.")
