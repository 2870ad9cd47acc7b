"""The classes of a classifier, from the labels as people spell them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hf_emonavi.data.layouts import listed
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

FEW_CLASSES = 10  # As in ratings by half stars. Up to this many labels are classes, whatever they look like.
FEWEST_ROWS = 5  # Of a class that is known only by its number.
_AS_THEY_ARE = "To train them as classes as they are, add --regression false."
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")


def label_key(label: str) -> str:
    """The same for all spellings of a label: `Spam` and `spam.`, or `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    whole = re.fullmatch(r"-?\d{1,15}(\.\d*(e[-+]?\d\d?)?|e\+\d\d)", key) and float(key).is_integer()
    return str(int(float(key))) if whole else re.sub(r"(?<=[^\W\d]{2})\.$", "", key)


def classes(counts: Mapping[str, int], source: str, as_they_are: bool = False) -> list[str]:
    """Each class by its commonest spelling, with whole numbers in their own order.

    Labels that do not look like classes are refused, unless they are to be taken `as_they_are`.
    """
    spellings: dict[str, list[str]] = {}
    for label, _ in Counter(dict(sorted(counts.items()))).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    if not as_they_are:
        rows = {key: sum(counts[label] for label in same) for key, same in spellings.items()}
        _check_combinations(rows, source)
        _check_numbers(rows, source)
        check_repeats(rows, source)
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
    if len(numbers) <= FEW_CLASSES or not all(map(_NUMBER.fullmatch, numbers)):
        return False
    return not _are_whole(numbers) or 2 * len(numbers) > sum(counts.values())


def check_repeats(counts: Mapping[str, int], source: str) -> None:
    if len(counts) > FEW_CLASSES and 2 * len(counts) > (total := sum(counts.values())):
        raise UserError(
            f"{source}: {len(counts):,} of its {total:,} labels are different ({listed(list(counts)[:3])}, …), so most "
            "classes have one row. If they are answers to write, name the columns with --prompt_column and "
            f"--response_column. {_AS_THEY_ARE}"
        )


def _are_whole(numbers: Iterable[str]) -> bool:
    return all(number.lstrip("+-").isdigit() for number in numbers)


def _check_numbers(rows: Mapping[str, int], source: str) -> None:
    """Many classes are numbered from 0 or 1 without a gap, and each has some rows. Other numbers may be scores."""
    numbers = [key for key in rows if _NUMBER.fullmatch(key.strip("%$€£ "))]
    if len(numbers) <= FEW_CLASSES:
        if len(numbers) == len(rows) and not _are_whole(numbers):
            logger.info("%s: %s are classes, in no order. For quantities, add --regression.", source, listed(numbers))
        return
    counted = any(rows.keys() == set(map(str, range(start, start + len(rows)))) for start in (0, 1))
    numbered = counted and min(rows.values()) >= FEWEST_ROWS and ("100" not in rows or "101" in rows)
    codes = any(re.fullmatch(r"0\d+", number) for number in numbers)
    if not (numbered or codes) and len(numbers) >= 0.9 * len(rows):
        others = [key for key in rows if not re.fullmatch(_NUMBER, key) or "," in key]
        fix = f"write each as a plain number, unlike {listed(others[:3])}, and add" if others else "add"
        raise UserError(
            f"{source}: the labels are {len(numbers):,} different numbers in {sum(rows.values()):,} rows "
            f"({listed(numbers[:5])}, …), which may be quantities. If so, {fix} --regression. {_AS_THEY_ARE}"
        )


def _check_combinations(rows: Mapping[str, int], source: str) -> None:
    """`a|b` joins two labels if each is found in another class too. With a space or a slash, it may be a name."""
    for separator in "|;,/+& ":
        parts = {key: {part.strip() for part in key.split(separator)} - {""} for key in rows}
        uses = Counter(part for own in parts.values() for part in own)
        sure = separator in "|;,"
        known = {part for part, count in uses.items() if count > 1 and (sure or part in rows)}
        joined = [key for key, own in parts.items() if len(own) > 1 and own <= known]
        if len(joined) > (not sure) and len(uses) < len(rows) + sure:
            raise UserError(
                f"{source}: {listed(joined[:3])} look like combinations of other labels. To give each text several "
                f"labels, add --label_separator {separator!r}. {_AS_THEY_ARE}"
            )
