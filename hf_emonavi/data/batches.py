"""Gather examples into batches, and share a batch's rows among micro-batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_emonavi.data.tokens import IGNORED, Example

SIZES_PER_DOUBLING = 5  # Rounding up to one of these sizes adds 7% on average.


@dataclass(frozen=True)
class Padding:
    """Pads rows into a tensor. The mask goes by position, so an EOS that doubles as the pad token keeps its label."""

    token: int
    rounded_to: float = 0  # Widths up to this one are rounded up to a few sizes.

    def __call__(self, rows: Sequence[Sequence[int]], value: int, left: bool = False) -> torch.Tensor:
        longest = max(map(len, rows))
        width = max(longest, int(min(round_up(longest, 16), self.rounded_to)))
        return torch.tensor(
            [[value] * (width - len(row)) + [*row] if left else [*row] + [value] * (width - len(row)) for row in rows]
        )

    def inputs(self, rows: Sequence[Sequence[int]], left: bool = False) -> dict[str, torch.Tensor]:
        mask = self([[1] * len(row) for row in rows], 0, left)
        return {"input_ids": self(rows, self.token, left), "attention_mask": mask}


def trained_tokens(example: Example) -> int:
    return len(example["labels"]) - int(example["labels"].count(IGNORED))


def round_up(tokens: int, multiple: int = 8) -> int:
    """The next of a few sizes. A GPU's libraries plan their work anew for each shape that they meet."""
    power = math.floor(SIZES_PER_DOUBLING * math.log2(tokens)) - SIZES_PER_DOUBLING
    sizes = (multiple * math.ceil(2 ** (step / SIZES_PER_DOUBLING) / multiple) for step in itertools.count(power))
    return next(size for size in sizes if size >= tokens)


def shared_opening(examples: Sequence[Example]) -> int:
    """How many tokens all rows begin with, such as a system prompt or tools, before any predicts a label."""
    count = 0
    for tokens, labels in zip(
        zip(*(example["input_ids"] for example in examples), strict=False),
        zip(*(example["labels"][1:] for example in examples), strict=False),
        strict=False,
    ):
        if len(set(tokens)) > 1 or set(labels) != {IGNORED}:
            break
        count += 1
    return count if len(examples) > 1 else 0


def deal(lengths: Sequence[int], hands: int, most: float = math.inf) -> list[list[int]]:
    """The rows in so many groups of like total length, with at most `most` rows in each."""
    groups: list[list[int]] = [[] for _ in range(min(hands, len(lengths)))]
    totals = [0] * len(groups)
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        lightest = min((at for at, group in enumerate(groups) if len(group) < most), key=totals.__getitem__)
        groups[lightest].append(row)
        totals[lightest] += lengths[row]
    return [sorted(group) for group in groups]


def deal_within(lengths: Sequence[int], budget: float) -> list[list[int]]:
    """Few groups, each of `budget` tokens at most or else of one row."""
    for hands in range(max(1, math.ceil(sum(min(n, budget) for n in lengths) / budget)), len(lengths)):
        groups = deal(lengths, hands)
        if all(len(group) == 1 or sum(lengths[row] for row in group) <= budget for group in groups):
            return groups
    return [[row] for row in range(len(lengths))]


def group_by_length(lengths: Sequence[int], pass_cost: float, budget: float = math.inf) -> list[list[int]]:
    """The grouping of rows with the fewest padded tokens, if each group costs as much again as `pass_cost` tokens.

    A group has `budget` padded tokens at most, or else one row.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best: list[tuple[float, int]] = [(0, 0)]  # For the shortest n rows: the least cost, and its last group's start.
    for end, row in enumerate(order, 1):
        starts = [start for start in range(end) if start == end - 1 or (end - start) * lengths[row] <= budget]
        best.append(min((best[start][0] + pass_cost + (end - start) * lengths[row], start) for start in starts))
    groups, end = [], len(order)
    while end:
        groups.append(sorted(order[best[end][1] : end]))
        end = best[end][1]
    return groups


class LikeLengths(torch.utils.data.Sampler[int]):
    """A random order in which each step's rows are of like length: `steps` at a time are sorted, then shuffled whole.

    Transformers' own sorts 50 steps at a time and leaves them so, which the loss would show as a sawtooth.
    """

    def __init__(self, lengths: NDArray[np.int_], rows_per_step: int, steps: int, seed: int) -> None:
        self._lengths, self._rows, self._steps, self._seed, self.epoch = lengths, rows_per_step, steps, seed, 0

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        draw = np.random.RandomState([self._seed, self.epoch])
        order, size = draw.permutation(len(self)), self._rows * self._steps
        whole = len(order) - len(order) % self._rows
        for start in range(0, whole, size):
            rows = order[start : min(start + size, whole)]
            steps = rows[self._lengths[rows].argsort(kind="stable")].reshape(-1, self._rows)
            yield from draw.permutation(steps).flatten().tolist()
        yield from order[whole:].tolist()


class EvenBatches:
    """A batch sampler whose batches, `processes` at a time, trade rows so that no process waits long for another."""

    def __init__(self, batches: Any, lengths: Any, processes: int) -> None:
        self._batches, self._lengths, self._processes = batches, lengths, processes
        self.sampler, self.batch_size, self.drop_last = batches.sampler, batches.batch_size, batches.drop_last

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._batches)
        while together := list(itertools.islice(batches, self._processes)):
            rows = list(itertools.chain(*together))
            if len(rows) == self._processes * self.batch_size:
                groups = deal(self._lengths[rows].tolist(), self._processes, self.batch_size)
                together = [[rows[at] for at in group] for group in groups]
            yield from together
