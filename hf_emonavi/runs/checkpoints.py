"""Tell whole checkpoints from broken ones. A checkpoint is whole once its marker, written last, lists its files."""

import contextlib
import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hf_emonavi.errors import UserError
from hf_emonavi.runs import ownership
from hf_emonavi.runs.records import MARKER, Record
from hf_emonavi.runs.storage import flush, follow_umask, read_record, write_record

UNFINISHED = ".unfinished"  # In a checkpoint while it is written or deleted, so that its remains are known as ours.

logger = logging.getLogger(__name__)


class Unwritable(UserError):
    """The run can go on from its last whole checkpoint, once there is room."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    marker: dict[str, Any]
    faults: list[str]

    @property
    def step(self) -> int:
        return int(self.marker["step"])

    @property
    def record(self) -> Record:
        return Record.read(self.marker)

    def is_ours(self) -> bool:
        """Whether a run wrote all that is in it, and nobody has changed that."""
        present = set(_files(self.path))
        if not self.marker:
            return not present or UNFINISHED in present
        return not self.faults and present <= {*self.marker["files"], MARKER, UNFINISHED}


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def inspect(path: Path) -> Checkpoint:
    """Compare a checkpoint's files with its marker."""
    marker = read_record(path / MARKER)
    if marker is None:
        # What else belongs there depends on the engine, but every checkpoint has these.
        absent = [name for name in ("trainer_state.json", "scheduler.pt") if not (path / name).is_file()]
        return Checkpoint(path, {}, [f"{name} is missing" for name in (*absent, MARKER)])
    faults = []
    for name, size in marker["files"].items():
        if not (path / name).is_file():
            faults.append(f"{name} is missing")
        elif (found := (path / name).stat().st_size) != size:
            faults.append(f"{name} has {found} bytes instead of {size}")
    return Checkpoint(path, marker, faults)


def find_all(folder: Path) -> list[Checkpoint]:
    """The checkpoints in a folder, whole or not, from the latest to the earliest."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return [inspect(path) for path in sorted(paths, key=lambda path: -int(path.name.split("-")[1])) if path.is_dir()]


def seal(path: Path, marker: dict[str, Any]) -> None:
    """Declare a checkpoint whole, once all of it is on the disk."""
    follow_umask(path)
    for entry in (*path.rglob("*"), path.parent):
        flush(entry)
    files = {name: (path / name).stat().st_size for name in _files(path) if name != UNFINISHED}
    write_record(path / MARKER, {**marker, "files": files})
    (path / UNFINISHED).unlink(missing_ok=True)


def _files(path: Path) -> list[str]:
    return [entry.relative_to(path).as_posix() for entry in sorted(path.rglob("*")) if entry.is_file()]


def begin(path: Path) -> None:
    """Make an empty checkpoint. What is in its place is deleted if it is ours, and otherwise moved aside."""
    if path.is_dir() and inspect(path).is_ours():
        remove(path)
    elif path.exists():
        names = (path.with_name(f"{path.name}.kept{number or ''}") for number in itertools.count())
        aside = path.rename(next(name for name in names if not name.exists()))
        logger.warning("%s is not as a run wrote it, so it is kept as %s.", path, aside.name)
    path.mkdir(parents=True)
    (path / UNFINISHED).touch()


def remove(path: Path) -> None:
    """Delete a checkpoint, in an order that leaves it either whole or known as unfinished."""
    (path / UNFINISHED).touch()
    (path / MARKER).unlink(missing_ok=True)
    for entry in sorted(path.iterdir(), key=lambda entry: entry.name == UNFINISHED):
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    path.rmdir()


def prune(folder: Path, keep: int | None) -> None:
    """Delete our unfinished checkpoints, and whole ones beyond the latest `keep`."""
    found = find_all(folder)
    kept = [checkpoint.path for checkpoint in found if not checkpoint.faults][: keep if keep and keep > 0 else None]
    for checkpoint in found:
        if checkpoint.path not in kept and checkpoint.is_ours():
            remove(checkpoint.path)


def latest(folder: Path) -> Checkpoint | None:
    return next((checkpoint for checkpoint in find_all(folder) if not checkpoint.faults), None)


def has_model(path: Path) -> bool:
    return bool(ownership.matching(path, ownership.WEIGHTS[:3]))


def link_model(source: Path, destination: Path) -> None:
    """Give a new folder the files of a model or an adapter, as second names for them where the disk allows."""
    if not has_model(source):
        raise UserError(f"{source} holds its weights only in shards. Continue the run under its own engine.")
    for path in ownership.matching(source, ownership.LOADED):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            copy.hardlink_to(path)
        except OSError:
            shutil.copyfile(path, copy)


def move_model(source: Path, destination: Path) -> None:
    """A file that a checkpoint has too is copied, as an edit to the one must not reach the other."""
    for path in ownership.matching(source, ownership.LOADED):
        moved = destination / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, moved) if path.stat().st_nlink > 1 else path.rename(moved)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """What could not be written whole is deleted."""
    try:
        yield
    except Exception as error:  # Each library reports a full disk in its own way, and tokenizers as a plain Exception.
        if not isinstance(error, OSError | RuntimeError | SafetensorError) and type(error) is not Exception:
            raise
        free = shutil.disk_usage(next(parent for parent in path.absolute().parents if parent.exists())).free
        shutil.rmtree(path, ignore_errors=True)
        raise Unwritable(f"Could not write {path}, with {free / 1e6:,.0f} MB of the disk free: {error}") from None
