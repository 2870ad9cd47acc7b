"""Tell whole checkpoints from broken ones. A checkpoint is whole once its marker, written last, lists its files."""

import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_emonavi.runs.storage import flush, read_record, write_record

MARKER = "emonavi_checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    marker: dict[str, Any]
    faults: list[str]

    @property
    def step(self) -> int:
        return int(self.marker["step"])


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
    entries = sorted(path.rglob("*"))
    for entry in (*entries, path.parent):
        flush(entry)
    files = {entry.relative_to(path).as_posix(): entry.stat().st_size for entry in entries if entry.is_file()}
    write_record(path / MARKER, {**marker, "files": files})


def remove(path: Path) -> None:
    """Delete a checkpoint, if there is one, starting with its marker."""
    (path / MARKER).unlink(missing_ok=True)
    if path.exists():
        shutil.rmtree(path)


def prune(folder: Path, keep: int | None, protected: Collection[Path] = ()) -> None:
    """Delete the broken checkpoints, and the whole ones beyond `keep`. The latest and the protected always stay."""
    found = find_all(folder)
    whole = [checkpoint.path for checkpoint in found if not checkpoint.faults]
    needed = [path for path in whole if path == whole[0] or path in protected]
    spare = [path for path in whole if path not in needed]
    kept = whole if not keep or keep < 0 else needed + spare[: max(0, keep - len(needed))]
    for checkpoint in found:
        if checkpoint.path not in kept:
            remove(checkpoint.path)
