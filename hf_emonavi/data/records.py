"""What every reader yields, the limits that all of them keep, and the JSON that any of them may hold."""

import ast
import contextlib
import itertools
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hf_emonavi.errors import UserError

MAX_ROW_CHARS = 1_000_000
MAX_DOCUMENT_CHARS = 10_000_000
MAX_PARSED_CHARS = 200_000_000  # For what is parsed in one piece: a .json file, or a workbook's table of strings.
MAX_NESTING = 32
# The end of an item in Python's notation, and the white space that NumPy writes after it in place of a comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\w.]+|[]}])(\s+(?=[-\w'"{[]))?""")

Record = tuple[str, dict[str, Any]]
"""Where a record stands, for messages, and its fields."""

HeaderTest = Callable[[Sequence[str]], bool]
"""Whether these names are those of a layout."""

Note = Callable[[str], None]
"""Takes a sentence about something that is in the data and is not trained."""


class Number(str):
    """A JSON number as it was typed. It is text in a reply, and a number again in a tool call."""


class Typed(str):
    """A workbook's date, time or truth value, as text. A workbook that we write gets the `value` back."""

    value: Any

    @classmethod
    def of(cls, value: Any, text: str) -> "Typed":
        typed = cls(text)
        typed.value = value
        return typed


class Document(str):
    """The text of a whole file, which may be longer than a row."""


def parse_json(text: str, where: str, hint: str = "") -> Any:
    """Parse JSON, keeping each number as the text that was typed."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs) and (twice := [name for name, value in pairs if value != fields[name]]):
            raise UserError(f"{where}: an object has two values for {twice[0][:40]!r}. Keep one.")
        return fields

    too_deep = UserError(f"{where}: lists and objects are nested more than {MAX_NESTING} deep.")
    try:
        value = json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.rstrip() else f"character {error.pos + 1}"
        raise UserError(f"{where}: not valid JSON at {place} ({error.msg}). {hint}".rstrip()) from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = list(itertools.chain.from_iterable(containers))
        if not level:
            break
    if any(map(_nests, level)):
        raise too_deep
    return value


def structure(value: Any) -> Any:
    """The list or object that a cell spells as JSON, or as Python, pandas or NumPy print it; or else the cell."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value) or len(value) > MAX_ROW_CHARS:
        return value
    with contextlib.suppress(UserError):
        return parse_json(value, "")
    errors = (UserError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
    with contextlib.suppress(*errors), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern backslashes.
        python = _ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value.strip())
        return parse_json(json.dumps(ast.literal_eval(python)), "")
    return value


def as_written(fields: dict[str, Any]) -> str:
    """A record as JSON. What JSON cannot hold becomes text, and a field past the limit on a cell becomes null."""

    def typed(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): typed(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(typed, item))
        if isinstance(item, Number) and len(item) < 100 and math.isfinite(float(item)):
            return json.loads(item)
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item if item is None or isinstance(item, int | float) else str(item)

    def size(item: Any) -> int:
        if _nests(item):
            return sum(map(size, item.values() if isinstance(item, dict) else item))
        return len(item) if isinstance(item, str | bytes) and not isinstance(item, Document) else 1

    kept = {name: typed(value) if size(value) <= MAX_ROW_CHARS else None for name, value in fields.items()}
    return json.dumps(kept, ensure_ascii=False).encode(errors="backslashreplace").decode()  # Escapes a lone surrogate.


def as_json(value: Any, where: str) -> Any:
    """A structure, or the JSON text of one, in plain JSON types."""
    if isinstance(value, str):
        value = parse_json(value, where) if value.strip() else None

    def typed(item: Any) -> Any:
        if isinstance(item, dict):
            return {as_text(key, where): typed(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(typed, item))
        if isinstance(item, Number):
            return json.loads(item) if len(item) < 100 else str(item)
        return item if item is None or isinstance(item, int | float) else as_text(item, where)

    return typed(value)


def as_text(value: Any, where: str) -> str:
    """A cell's text. A missing value is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if not isinstance(value, str):
        raise UserError(f"{where}: expected text, found a {type(value).__name__}.")
    check_length(len(value), where, MAX_DOCUMENT_CHARS if isinstance(value, Document) else MAX_ROW_CHARS)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: character {error.start + 1} is half of a Unicode surrogate pair.") from None
    return str(value)


def check_names(names: Sequence[str], where: str) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise UserError(f"{where}: the header names {name!r} more than once.")


def check_length(length: int, where: str, limit: int = MAX_ROW_CHARS) -> None:
    if length > limit:
        raise UserError(f"{where}: longer than the limit of {limit:,} characters.")


def is_blank(value: Any) -> bool:
    """Whether ignoring this value loses nothing."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def _nests(value: Any) -> bool:
    return isinstance(value, list | dict)
