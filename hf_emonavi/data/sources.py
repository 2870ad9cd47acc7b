"""Load the rows of files or of a dataset's split into a memory-mapped, cached `Dataset`."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.exceptions import DatasetGenerationError

from hf_emonavi.data.digests import code_digest, digest, digest_files
from hf_emonavi.data.labels import classes
from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.paths import File, Part
from hf_emonavi.data.reading import NOTHING_TO_TRAIN, name_of, rows_with_fields
from hf_emonavi.data.records import as_written
from hf_emonavi.data.rows import Row, kind_of_row
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

# A row is stored as JSON, since the arguments of tool calls have no fixed types. The notes that arose while it was
# read are stored with it, so that a run which finds the cache repeats them. "fields" is the user's own row.
FEATURES = Features({name: Value("string") for name in ("row", "where", "label", "notes", "fields")})
WRITTEN_AT_ONCE = 500


@dataclass(frozen=True)
class Source:
    """The rows to train on, or those to hold out."""

    name: str
    rows: Dataset
    mix: tuple[tuple["Source", float], ...] = ()  # If it has weighted parts: each, and its uses in an epoch.

    def each(self) -> Iterator[Row]:
        return map(json.loads, self._cells("row"))

    def identity(self) -> str:
        """The same for the same rows, whatever the file's name, format or line ends."""
        return f"{len(self.rows)} rows with digest {digest(self.each())}"

    def kind(self) -> str:
        """That of the first row, as `kind_of_row` names it."""
        if (kind := next(filter(None, map(kind_of_row, self.each())), None)) is None:
            raise UserError(f"{self.name}: {NOTHING_TO_TRAIN}")
        return kind

    def labels(self) -> list[str]:
        """The names of the classes; none unless the rows are labelled."""
        return classes(Counter(filter(None, self._cells("label"))), self.name) if self.kind() == "labelled" else []

    def _cells(self, name: str) -> Iterator[str]:
        for batch in self.rows.select_columns(name).with_format("arrow").iter(1000):
            yield from batch[name].to_pylist()


def load_source(parts: Sequence[Part], columns: Columns, separator: str | None = None) -> Source:
    """Read the rows, or find them in the cache, and say what is ignored."""
    files = [digest_files([part.path]) for part in parts if isinstance(part, File)]
    # `datasets` would take a list for shards, and hash a split by its content.
    contents = [part if isinstance(part, File) else (part.name, part.dataset._fingerprint) for part in parts]
    key = digest([repr(contents), files, repr(columns), separator, code_digest()])
    arguments = {"parts": tuple(parts), "columns": columns, "separator": separator}
    try:
        rows = Dataset.from_generator(
            _stored_rows, features=FEATURES, gen_kwargs=arguments, fingerprint=key, writer_batch_size=WRITTEN_AT_ONCE
        )
    except DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError | OSError):
            raise error.__cause__ from None
        raise
    source = Source(name_of(parts), rows)
    for notes in filter(None, source._cells("notes")):
        logger.warning("%s", notes)
    return source


def mixed(sources: Sequence[Source], weights: Sequence[float]) -> Source:
    for source in sources[1:]:
        if source.kind() != sources[0].kind():
            raise UserError(f"{sources[0].name} and {source.name} have different kinds of rows. Train on one.")
    name = sources[0].name + f" and {len(sources) - 1:,} more" * (len(sources) > 1)
    return Source(name, concatenate_datasets([s.rows for s in sources]), tuple(zip(sources, weights, strict=True)))


def _stored_rows(parts: Sequence[Part], columns: Columns, separator: str | None) -> Iterator[dict[str, Any]]:
    notes: list[str] = []
    for where, row, fields in rows_with_fields(parts, columns, separator, notes.append):
        text = json.dumps(row, ensure_ascii=False)
        yield {
            "row": text,
            "where": where,
            "label": row["label"],
            "notes": "\n".join(notes),
            "fields": as_written(fields),
        }
        notes.clear()
