"""Pad examples into a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hf_emonavi.data.tokens import IGNORED


@dataclass(frozen=True)
class Collator:
    """Pads on the right and masks by position, so that an EOS that doubles as the pad token keeps its label."""

    pad_token_id: int

    def __call__(self, examples: Sequence[Mapping[str, list[int]]]) -> dict[str, torch.Tensor]:
        width = max(len(example["input_ids"]) for example in examples)

        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return torch.tensor([row + [value] * (width - len(row)) for row in rows])

        return {
            "input_ids": padded([example["input_ids"] for example in examples], self.pad_token_id),
            "attention_mask": padded([[1] * len(example["input_ids"]) for example in examples], 0),
            "labels": padded([example["labels"] for example in examples], IGNORED),
        }
