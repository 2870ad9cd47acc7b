"""Read several labels of one text, in the forms in which tools write them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hf_emonavi.data.labels import label_key
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.records import Number, as_text, structure
from hf_emonavi.errors import UserError

_BITS = {"1": True, "true": True, "0": False, "false": False}
_TICKS = _BITS | {"x": True, "yes": True, "no": False, "": False}  # In a column of its own, a label may be ticked.


class LabelCells:
    """The first cells of a file show whether `[0, 1]` names two classes or says no to one and yes to the next."""

    def __init__(self, sample: Iterable[Any], separator: str | None) -> None:
        lists = [value for value in map(structure, sample) if isinstance(value, list) and value]
        bits = [value for value in lists if len(value) > 1 and _are_bits(value)]
        repeats = any(len(set(map(_key, value))) < len(value) for value in bits)
        positional = bits and (len(bits) == len(lists) or (repeats and 2 * len(bits) >= len(lists)))
        self._width = Counter(map(len, bits)).most_common(1)[0][0] if positional else 0
        self._separator = separator

    def read(self, value: Any, where: str) -> tuple[list[str], list[str]] | None:
        """The labels that the text has, and those that it is said not to have; or None for a single label."""
        if isinstance(value := structure(value), dict):
            if odd := [name for name, tick in value.items() if _key(tick) not in _TICKS]:
                raise UserError(f"{where}: {odd[0]!r} must be 0 or 1; got {listed([str(value[odd[0]])])}.")
            return _marked(sorted(value.items()))
        if not isinstance(value, list):
            if self._separator is None:
                return None
            value = as_text(value, where).split(self._separator)
        elif any(isinstance(item, Number | float) and "." in _key(item) for item in value):
            raise UserError(f"{where}: a list of fractions cannot be trained. Give 0 or 1 for each class, or names.")
        elif self._width and value:
            if len(value) != self._width or not _are_bits(value):
                raise UserError(f"{where}: expected a 0 or 1 for each of {self._width} classes, as other rows have.")
            return _marked(list(enumerate(value)))
        elif len(value) > 2 and _are_bits(value):
            raise UserError(f"{where}: this is a 0 or 1 for each class, but other rows list their classes.")
        return [label for item in value if (label := as_text(item, where).strip())], []


def check_plain_text(sample: Sequence[dict[str, Any]], text: str, source: str) -> None:
    """Refuse to learn the texts themselves if they seem to have a column for each label."""
    columns = {name: [fields.get(name) for fields in sample] for name in sample[0] if name != text}
    ticked = [name for name, cells in columns.items() if _are_bits(cells)]
    if len(ticked) > 1 and 2 * len(ticked) >= len(columns) and any(len(set(columns[name])) > 1 for name in ticked):
        raise UserError(
            f"{source}: the columns {listed(ticked)} hold only 0 and 1, like labels. To classify the texts, add "
            f"--label_column {','.join(ticked)!r}. To learn the texts themselves, add --text_column {text!r}."
        )


def _marked(ticks: Collection[tuple[Any, Any]]) -> tuple[list[str], list[str]]:
    yes, no = ([str(name).strip() for name, tick in ticks if _TICKS[_key(tick)] is on] for on in (True, False))
    return yes, no


def _key(value: Any) -> str:
    return label_key(str(value)) if value is not None else ""


def _are_bits(values: Iterable[Any]) -> bool:
    return all(_key(value) in _BITS for value in values)
