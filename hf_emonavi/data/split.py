"""Choose the examples to hold out."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_emonavi.errors import UserError

SHARE = 0.05
FEWEST, MOST = 16, 256


def held_out_size(examples: int) -> int:
    """5% of the examples, between 16 and 256, but no more than a fifth."""
    return max(1, min(max(FEWEST, round(SHARE * examples)), MOST, examples // 5))


def hold_out(groups: ArrayLike) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The indices to train on and to hold out. Examples of one group, that is one prompt, stay together.

    A group's number is a hash of its prompt, so taking the lowest is a random choice that depends on neither the
    order of the rows nor the seed.
    """
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) < 2:
        raise UserError("Cannot hold out any rows, as they all have the same prompt. Add rows, or give --eval_file.")
    count = int(sizes.sum())
    wanted = held_out_size(count)
    held, total = [], 0
    for group, size in zip(distinct, sizes, strict=True):
        if total + size <= min(2 * wanted, count // 2):
            held.append(group)
            total += size
        if total >= wanted:
            break
    chosen = np.isin(groups, held or [distinct[sizes.argmin()]])
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)
