"""Short names for content, which key the caches and tell one run's inputs from another's."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

LENGTH = 16


def digest(values: Iterable[Any]) -> str:
    """The digest of a stream of JSON values."""
    sha = hashlib.sha256()
    for value in values:
        sha.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return sha.hexdigest()[:LENGTH]


def digest_files(paths: Iterable[Path]) -> str:
    """The digest of the files' bytes."""
    sha = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                sha.update(block)
    return sha.hexdigest()[:LENGTH]


@functools.cache
def code_digest() -> str:
    """The digest of this subpackage, so that a cache never outlives the code that filled it."""
    return digest_files(sorted(Path(__file__).parent.glob("*.py")))
