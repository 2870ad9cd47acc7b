"""Change entries of a dict, or attributes of an object, for a while only."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def substituted(target: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """`target` is a dict, such as an object's `vars`."""
    before = {name: target[name] for name in values if name in target}
    target.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            target.pop(name, None)
        target.update(before)
