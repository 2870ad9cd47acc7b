"""Choose the examples to hold out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_emonavi.errors import UserError

SHARE = 0.05
FEWEST = 16
SPARED = 5  # A class with fewer prompts than this needs them all for training.


@dataclass(frozen=True)
class Split:
    """A run records it, so that the same rows are held out whichever release continues the run."""

    most: int = 512
    stratified: bool = True

    def size(self, examples: int) -> int:
        """5% of the examples, from 16 to `most`, but no more than a fifth."""
        return max(1, min(max(FEWEST, round(SHARE * examples)), self.most, examples // 5))

    def hold_out(self, groups: ArrayLike, strata: ArrayLike = 0) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indices to train on and to hold out. Examples of one group, that is one prompt, stay together.

        A group's number is a hash of its prompt, so taking the lowest is a random choice that depends on neither the
        order of the rows nor the seed.
        """
        distinct, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        if len(distinct) < 2:
            raise UserError(
                "Cannot hold out any rows, as they all have the same prompt. Add rows, or give --eval_file."
            )
        own_strata = np.zeros(len(distinct), dtype=int)
        np.maximum.at(own_strata, places, strata if self.stratified else 0)
        count = int(sizes.sum())
        wanted, held, total = self.size(count), [], 0
        for at in in_proportion(own_strata):
            if total + sizes[at] <= min(2 * wanted, count // 2):
                held.append(distinct[at])
                total += sizes[at]
            if total >= wanted:
                break
        chosen = np.isin(groups, held or [distinct[sizes.argmin()]])
        return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def in_proportion(strata: NDArray[np.int_]) -> NDArray[np.intp]:
    """An order that begins with one of each stratum, and of which any longer beginning has each in proportion."""
    turns = np.zeros(len(strata))
    for members in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata)):
        turns[members] = (np.arange(len(members)) + 0.5) / len(members)
        if len(members) >= SPARED:
            turns[members[0]] -= 1
    return turns.argsort(kind="stable")
