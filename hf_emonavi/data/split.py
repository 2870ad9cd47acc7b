"""Choose the examples to hold out."""

from collections import Counter
from collections.abc import Sequence

from hf_emonavi.data.errors import UserError

SHARE = 0.05
FEWEST, MOST = 16, 256


def held_out_size(examples: int) -> int:
    """5% of the examples, between 16 and 256, but no more than a fifth."""
    return max(1, min(max(FEWEST, round(SHARE * examples)), MOST, examples // 5))


def hold_out(groups: Sequence[int]) -> tuple[list[int], list[int]]:
    """The indices to train on and to hold out. Examples of one group, that is one prompt, stay together.

    A group's number is a hash of its prompt, so taking the lowest is a random choice that depends on neither the
    order of the rows nor the seed.
    """
    sizes = Counter(groups)
    if len(sizes) < 2:
        raise UserError("Cannot hold out any rows, as they all have the same prompt. Add rows, or give --eval_file.")
    wanted = held_out_size(len(groups))
    held: set[int] = set()
    total = 0
    for group in sorted(sizes):
        if total < wanted and total + sizes[group] <= min(2 * wanted, len(groups) // 2):
            held.add(group)
            total += sizes[group]
    held = held or {min(sizes, key=lambda group: (sizes[group], group))}
    return (
        [at for at, group in enumerate(groups) if group not in held],
        [at for at, group in enumerate(groups) if group in held],
    )
