"""Read Parquet files and `datasets` objects as records. Importing this is slow, so text files do without it."""

import datetime
import decimal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy
import pyarrow
from datasets import ClassLabel, Dataset, Features, Value
from datasets.exceptions import DatasetsError
from pyarrow import parquet

from hf_emonavi.data.records import MAX_ROW_CHARS, Number, Record, check_names
from hf_emonavi.errors import UserError

BATCH_ROWS = 100
BATCH_BYTES = 100_000_000
MOST_PACKING = 900  # Even rows that differ in one word do not pack this well.


def parquet_records(path: Path) -> Iterator[Record]:
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            check_names(file.schema_arrow.names, str(path))
            features = Features.from_arrow_schema(file.schema_arrow)
            yield from _records(file.iter_batches(_batch_rows(file.metadata, path)), features, str(path))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


def _batch_rows(metadata: Any, path: Path) -> int:
    """How many rows can safely be unpacked at once. The file's footer shows that, before any is."""
    longest = 1.0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns if group.num_rows else 0)):
            size, each = column.total_uncompressed_size, column.num_values / group.num_rows
            packing = size / max(1, column.total_compressed_size)
            bloated = packing > MOST_PACKING or size / group.num_rows > 4 * MAX_ROW_CHARS
            if each > MAX_ROW_CHARS or (size > BATCH_BYTES and bloated):
                raise UserError(
                    f"{path}: the column {column.path_in_schema!r} unpacks to {column.num_values:,} values and "
                    f"{size:,} bytes in {group.num_rows:,} rows, too much to read at once. Shorten or remove it."
                )
            # A dictionary stores a value once, however many rows have it.
            stored = (
                (column.data_page_offset - column.dictionary_page_offset) * packing if column.has_dictionary_page else 0
            )
            longest = max(longest, 100 * each, stored)
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / longest)))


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
    except IndexError:  # As `datasets` fails on one that was saved with no rows.
        raise UserError(f"The dataset {name!r} has a split with no rows.") from None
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
    if isinstance(value, float) and (kind := getattr(feature, "dtype", "")) in ("float16", "float32"):
        return float(str(numpy.dtype(kind).type(value)))
    if isinstance(value, decimal.Decimal):
        return Number(f"{value:f}")
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.date | datetime.time) else value
