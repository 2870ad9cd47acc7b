"""Load the rows of a file or of a dataset's split into a memory-mapped, cached `Dataset`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, List, Value
from datasets.exceptions import DatasetGenerationError

from hf_emonavi.data.arrow import split_records
from hf_emonavi.data.digests import code_digest, digest_files
from hf_emonavi.data.files import check_file, read_records
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.rows import Row, to_rows
from hf_emonavi.errors import UserError

_STRING = Value("string")
FEATURES = Features({"messages": List({"role": _STRING, "content": _STRING}), "text": _STRING, "label": _STRING})


def load_file(path: Path, columns: Columns, separator: str | None = None) -> Dataset:
    """The rows of a local file."""
    check_file(path)
    return _cached(_file_rows, path=str(path), columns=columns, separator=separator, content=digest_files([path]))


def load_split(split: Dataset, source: str, columns: Columns) -> Dataset:
    """The rows of one of a dataset's splits."""
    return _cached(_split_rows, split=split, source=source, columns=columns)


def _file_rows(path: str, columns: Columns, separator: str | None, **_cache_key: str) -> Iterator[Row]:
    yield from to_rows(read_records(Path(path), columns.accepts, separator), columns, path)


def _split_rows(split: Dataset, source: str, columns: Columns, **_cache_key: str) -> Iterator[Row]:
    yield from to_rows(split_records(split, source), columns, source)


def _cached(generator: Any, **arguments: Any) -> Dataset:
    try:
        return Dataset.from_generator(generator, features=FEATURES, gen_kwargs={**arguments, "code": code_digest()})
    except DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError | OSError):
            raise error.__cause__ from None
        raise
