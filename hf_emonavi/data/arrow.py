"""Read Parquet files and `datasets` objects as records. Importing this is slow, so text files do without it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import ClassLabel, Dataset, Features, Value
from datasets.exceptions import DatasetsError
from pyarrow import parquet

from hf_emonavi.data.records import Record
from hf_emonavi.errors import UserError

BATCH_ROWS = 100


def parquet_records(path: Path) -> Iterator[Record]:
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            yield from _records(file.iter_batches(BATCH_ROWS), features, str(path))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


def split_records(split: Dataset, source: str) -> Iterator[Record]:
    yield from _records(split.with_format("arrow").iter(BATCH_ROWS), split.features, source)


def load_splits(name: str, config: str | None = None) -> dict[str, Dataset]:
    """The splits of a Hub dataset, of one saved with `save_to_disk`, or of a folder that `load_dataset` reads."""
    try:
        if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            return {"train": saved} if isinstance(saved, Dataset) else dict(saved)
        if datasets.load_dataset_builder(name, config).name != "csv":
            return dict(datasets.load_dataset(name, config))
        # Left alone, the CSV loader reads NA as missing and 007 as 7.
        first = next(iter(datasets.load_dataset(name, config, streaming=True).values()))
        features = Features({column: Value("string") for column in next(iter(first), {})})
        return dict(datasets.load_dataset(name, config, features=features, na_filter=False))
    except (OSError, ValueError, DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {name!r}: {error.__cause__ or error}") from None


def _records(batches: Iterable[Any], features: Features, source: str) -> Iterator[Record]:
    for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
        yield f"{source}, row {number}", {name: _shown(value, features[name]) for name, value in fields.items()}


def _shown(value: Any, feature: Any) -> Any:
    """A value as its author saw it."""
    if isinstance(value, list):
        return [_shown(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict):
        # Arrow gives every object the keys of all, so one call would get the arguments of every other, as nulls.
        inner = feature if isinstance(feature, dict) else {}
        return {key: _shown(item, inner.get(key)) for key, item in value.items() if item is not None}
    if isinstance(feature, ClassLabel) and value is not None:
        return feature.names[value] if 0 <= value < len(feature.names) else None
    return value
