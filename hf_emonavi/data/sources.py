"""Load the rows of a file or a Hub dataset into a memory-mapped, cached `Dataset`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, Features, List, Value
from datasets.exceptions import DatasetGenerationError, DatasetsError

from hf_emonavi.data.digests import code_digest, digest_files
from hf_emonavi.data.errors import UserError
from hf_emonavi.data.files import check_file, read_records
from hf_emonavi.data.rows import Columns, Row, to_rows

FEATURES = Features({"messages": List({"role": Value("string"), "content": Value("string")}), "text": Value("string")})


def load_file(path: Path, columns: Columns, separator: str | None = None) -> Dataset:
    """The rows of a local file."""
    check_file(path)
    return _cached(_file_rows, path=str(path), columns=columns, separator=separator, content=digest_files([path]))


def load_splits(name: str, config: str | None) -> dict[str, Dataset]:
    """The splits of a Hub dataset, or of a folder that `datasets.load_dataset` reads."""
    try:
        builder = datasets.load_dataset_builder(name, config)
        if builder.name != "csv":
            return dict(datasets.load_dataset(name, config))
        # Left alone, the CSV loader reads NA as missing and 007 as 7.
        first = next(iter(datasets.load_dataset(name, config, streaming=True).values()))
        features = Features({column: Value("string") for column in next(iter(first), {})})
        return dict(datasets.load_dataset(name, config, features=features, na_filter=False))
    except (OSError, ValueError, DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {name!r}: {error.__cause__ or error}") from None


def load_split(splits: dict[str, Dataset], split: str, name: str, columns: Columns) -> Dataset:
    """The rows of one of a dataset's splits."""
    if split not in splits:
        raise UserError(f"The dataset {name!r} has no split {split!r}. It has {', '.join(splits)}.")
    return _cached(_split_rows, split=splits[split], source=f"{name} ({split})", columns=columns)


def _file_rows(path: str, columns: Columns, separator: str | None, **_cache_key: str) -> Iterator[Row]:
    yield from to_rows(read_records(Path(path), columns.accepts, separator), columns, path)


def _split_rows(split: Dataset, source: str, columns: Columns, **_cache_key: str) -> Iterator[Row]:
    yield from to_rows(((f"{source}, row {at}", fields) for at, fields in enumerate(split, 1)), columns, source)


def _cached(generator: Any, **arguments: Any) -> Dataset:
    try:
        return Dataset.from_generator(generator, features=FEATURES, gen_kwargs={**arguments, "code": code_digest()})
    except DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError | OSError):
            raise error.__cause__ from None
        raise
