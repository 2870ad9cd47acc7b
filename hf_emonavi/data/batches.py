"""Gather examples into batches, and share a batch's rows among passes through the model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_emonavi.data.tokens import IGNORED

Example = Mapping[str, list[int]]
SIZES_PER_DOUBLING = 5  # Rounding up to one of these sizes adds 7% on average.


@dataclass(frozen=True)
class Collator:
    """Pads on the right and masks by position, so that an EOS that doubles as the pad token keeps its label."""

    pad_token_id: int
    classify: bool = False  # Each example then has one label, not one per token.

    def __call__(self, examples: Sequence[Example], width: int = 0) -> dict[str, torch.Tensor]:
        width = max(width, *(len(example["input_ids"]) for example in examples))

        def padded(rows: list[list[int]], value: int, single: bool = False) -> torch.Tensor:
            return torch.tensor([row[0] if single else row + [value] * (width - len(row)) for row in rows])

        return {
            "input_ids": padded([example["input_ids"] for example in examples], self.pad_token_id),
            "attention_mask": padded([[1] * len(example["input_ids"]) for example in examples], 0),
            "labels": padded([example["labels"] for example in examples], IGNORED, self.classify),
        }


def trained_tokens(example: Example) -> int:
    return len(example["labels"]) - int(example["labels"].count(IGNORED))


class Rows:
    """Examples that stay on the host while their batch goes to the device, so that planning never waits for it."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = list(examples)


def gather_rows(examples: Sequence[Example]) -> dict[str, Any]:
    """A batch with no padding. Trainer counts rows, tokens and labels in its tensors."""
    flat = {name: np.concatenate([example[name] for example in examples]) for name in ("input_ids", "labels")}
    lengths = torch.tensor([len(example["input_ids"]) for example in examples])
    return {"lengths": lengths, **{name: torch.from_numpy(ids) for name, ids in flat.items()}, "rows": Rows(examples)}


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
