"""Pad examples into a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hf_emonavi.data.tokens import IGNORED


@dataclass(frozen=True)
class Collator:
    """Pads on the right and masks by position, so that an EOS that doubles as the pad token keeps its label."""

    pad_token_id: int
    classify: bool = False  # Each example then has one label, not one per token.

    def __call__(self, examples: Sequence[Mapping[str, list[int]]]) -> dict[str, torch.Tensor]:
        width = max(len(example["input_ids"]) for example in examples)

        def padded(rows: list[list[int]], value: int, single: bool = False) -> torch.Tensor:
            return torch.tensor([row[0] if single else row + [value] * (width - len(row)) for row in rows])

        return {
            "input_ids": padded([example["input_ids"] for example in examples], self.pad_token_id),
            "attention_mask": padded([[1] * len(example["input_ids"]) for example in examples], 0),
            "labels": padded([example["labels"] for example in examples], IGNORED, self.classify),
        }


def group_by_length(lengths: Sequence[int], pass_cost: float) -> list[list[int]]:
    """The grouping of rows with the fewest padded tokens, if each group costs as much again as `pass_cost` tokens."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best: list[tuple[float, int]] = [
        (0, 0)
    ]  # For the shortest n rows: the least cost, and where its last group starts.
    for end, row in enumerate(order, 1):
        best.append(min((best[start][0] + pass_cost + (end - start) * lengths[row], start) for start in range(end)))
    groups, end = [], len(order)
    while end:
        groups.append(order[best[end][1] : end])
        end = best[end][1]
    return groups


def split_batch(batch: Mapping[str, torch.Tensor], pass_cost: float) -> list[dict[str, torch.Tensor]]:
    """Smaller batches of the same rows, each cut to its own longest row."""
    lengths = batch["attention_mask"].sum(1).tolist()
    return [
        {name: value[rows] if value.ndim == 1 else value[rows, : lengths[rows[-1]]] for name, value in batch.items()}
        for rows in group_by_length(lengths, pass_cost)
    ]
