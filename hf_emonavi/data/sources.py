"""Load the rows of files or of a dataset's split into a memory-mapped, cached `Dataset`."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.exceptions import DatasetGenerationError

from hf_emonavi.data.digests import code_digest, digest, digest_files
from hf_emonavi.data.labels import check_repeats, classes, label_key
from hf_emonavi.data.layouts import Columns, listed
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
        rows = ({key: value for key, value in row.items() if key not in ("skipped", "classes")} for row in self.each())
        return f"{len(self.rows)} rows with digest {digest(rows)}"

    def kind(self) -> str:
        """That of the first row, as `kind_of_row` names it."""
        if (kind := next(filter(None, map(kind_of_row, self.each())), None)) is None:
            reason = next((row["skipped"] for row in self.each() if "skipped" in row), None)
            raise UserError(f"{self.name}: {f'nothing to train on, as {reason}.' if reason else NOTHING_TO_TRAIN}")
        return kind

    def labels(self, as_they_are: bool = False) -> list[str]:
        """The classes of the texts or words. Labels that make no sense are refused, unless `as_they_are`."""
        if (kind := self.kind()) == "labelled":
            return classes(Counter(filter(None, self._cells("label"))), self.name, as_they_are)
        counts, shared = Counter[str](), None
        for row in filter(kind_of_row, self.each()) if kind in ("tagged", "tokens") else ():
            own = row.get("labels", row.get("tags", []))
            counts.update(own)
            counts.update(dict.fromkeys(row.get("classes", ()), 0))
            shared = set(map(label_key, own)) if shared is None else shared and shared & set(map(label_key, own))
        if shared is not None and not as_they_are:
            used = {label_key(label) for label, count in counts.items() if count}
            if not used or (len(used) == 1 if kind == "tokens" else shared == used):
                said = (
                    f"every row has the same labels, {listed(sorted(used))}"
                    if used
                    else "every row's list of labels is empty"
                )
                raise UserError(f"{self.name}: {said}, so there is nothing to learn.")
            if shared and kind == "tagged":
                logger.warning(
                    "%s: every row has %s, so the model will always give it.", self.name, listed(sorted(shared))
                )
            check_repeats(+counts, self.name)
        return classes(counts, self.name, as_they_are=True)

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
    stored = (
        {
            "row": json.dumps(row, ensure_ascii=False),
            "where": where,
            "label": row["label"],
            "fields": as_written(fields),
        }
        for where, row, fields in rows_with_fields(parts, columns, separator, notes.append)
    )
    for one, _ in itertools.pairwise(itertools.chain(stored, [{}])):  # One behind, as some notes follow the last row.
        yield one | {"notes": "\n".join(notes)}
        notes.clear()
