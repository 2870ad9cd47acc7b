"""Small versioned JSON files that are either whole or absent, whenever the process dies."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from hf_emonavi.errors import UserError

FORMAT_VERSION = 4


def flush(path: Path) -> None:
    """Force a file's content, or a folder's list of names, to the disk."""
    if os.name == "nt":  # Windows cannot open a folder, nor flush a file that is open for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def follow_umask(folder: Path) -> None:
    """Let whoever may read a folder that we made read its files. safetensors leaves weights to their owner alone."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(OSError):  # Mounted buckets and shares may have no modes to set.
                path.chmod(mode)


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Replace `path` in one step."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps({**record, "format_version": FORMAT_VERSION}, indent=2) + "\n", encoding="utf-8")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def read_record(path: Path) -> dict[str, Any] | None:
    """The record, or None if it is absent or damaged. A newer format is refused."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        refuse_newer(path, record["format_version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return dict(record)


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this hf-emonavi reads up to version {FORMAT_VERSION}. "
            "Upgrade hf-emonavi."
        )
