"""The classes of a classifier, from the labels as people spell them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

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
        _check_numbers(counts, list(spellings), source)
    for same in spellings.values():
        if len(same) > 1:
            logger.info("%s: the labels %s are one class.", source, listed(same))
    names = [key if key.isdigit() and len(same) > 1 else same[0] for key, same in spellings.items()]
    return sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name))


def keep_numbering(found: Sequence[str], known: Sequence[str]) -> list[str]:
    """The classes of a trained head, if the labels that were found are among them, however spelt."""
    return list(known if set(map(label_key, found)) <= set(map(label_key, known)) else found)


def are_quantities(counts: Mapping[str, int]) -> bool:
    """Whether the labels are too many different numbers to be classes."""
    numbers = set(map(label_key, counts))
    if len(numbers) <= MOST_NUMERIC_GRADES or not all(map(_NUMBER.fullmatch, numbers)):
        return False
    return not _are_whole(numbers) or 2 * len(numbers) > sum(counts.values())


def _are_whole(numbers: Iterable[str]) -> bool:
    return all(number.lstrip("+-").isdigit() for number in numbers)


def _check_numbers(counts: Mapping[str, int], numbers: list[str], source: str) -> None:
    if are_quantities(counts):
        raise UserError(
            f"{source}: the labels are {len(numbers):,} different numbers in {sum(counts.values()):,} rows "
            f"({listed(numbers[:5])}), which look like quantities, not classes."
        )
    if not _are_whole(numbers):
        logger.warning(
            "%s: the numbers %s are trained as classes, in no order. For quantities, add --regression.",
            source,
            listed(sorted(numbers)),
        )
