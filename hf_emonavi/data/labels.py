"""The classes of a classifier, from the labels as people spell them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from hf_emonavi.data.layouts import listed
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

MOST_NUMERIC_GRADES = 10  # As in ratings by half stars.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")


def label_key(label: str) -> str:
    """The same for all spellings of a label: `Spam` and `spam`, or `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    whole = re.fullmatch(r"-?\d{1,15}\.\d*(e[-+]?\d\d?)?", key) and float(key).is_integer()
    return str(int(float(key))) if whole else key


def classes(counts: Mapping[str, int], source: str) -> list[str]:
    """Each class by its commonest spelling, with whole numbers in their own order."""
    spellings: dict[str, list[str]] = {}
    for label, _ in Counter(dict(sorted(counts.items()))).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    if spellings and all(map(_NUMBER.fullmatch, spellings)):
        _check_numbers(list(spellings), sum(counts.values()), source)
    for same in spellings.values():
        if len(same) > 1:
            logger.info("%s: the labels %s are one class.", source, listed(same))
    names = [key if key.isdigit() and len(same) > 1 else same[0] for key, same in spellings.items()]
    return sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name))


def keep_numbering(found: Sequence[str], known: Sequence[str]) -> list[str]:
    """The classes of a trained head, if the labels that were found are among them, however spelt."""
    return list(known if set(map(label_key, found)) <= set(map(label_key, known)) else found)


def _check_numbers(numbers: list[str], rows: int, source: str) -> None:
    whole = all(number.lstrip("+-").isdigit() for number in numbers)
    if len(numbers) > MOST_NUMERIC_GRADES and (not whole or 2 * len(numbers) > rows):
        raise UserError(
            f"{source}: the labels are {len(numbers):,} different numbers in {rows:,} rows ({listed(numbers[:5])}), "
            "which look like quantities. The recipes train classes, not regression: give each class a name."
        )
    if not whole:
        logger.warning("%s: the numbers %s are trained as classes, in no order.", source, listed(sorted(numbers)))
