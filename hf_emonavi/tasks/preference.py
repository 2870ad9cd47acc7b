"""Pairs of a chosen and a rejected reply, learned by direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.batches import trained_tokens
from hf_emonavi.data.examples import TOKENS
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Encoder, Example
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.causal import Causal
from hf_emonavi.tasks.task import Exchange, Task
from hf_emonavi.training.forward import Forward

TIE = 1e-3  # A smaller margin is rounding, and counts as half right.


@dataclass(frozen=True)
class Preference(Causal):
    """A prediction is by how much more than the reference the model prefers the chosen reply, in log odds."""

    name = "preference"
    title = "preferred replies (DPO)"
    kinds = ("preference",)
    unit = "pair"
    measure = "preference_accuracy"
    columns: ClassVar = {"rejected_ids": TOKENS, "rejected_labels": TOKENS}
    needs_reference = True
    smooths_labels = False

    beta: float = 0.1

    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> Task:
        return cls(beta=options.dpo_beta or cls.beta)

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        sides = [encoder.chat(row | {"messages": row[side]}) for side in ("messages", "rejected")]
        if any(len(side) != 1 for side in sides):
            raise UserError("the chat template renders this reply as several sequences, and a pair needs one each.")
        (chosen,), (rejected,) = sides
        needs = {"needs": max(chosen["needs"], rejected["needs"])}
        if "skipped" in chosen or "skipped" in rejected:
            return [needs | {"skipped": f"{encoder.limit} cuts off a whole reply"}]
        if chosen["input_ids"] == rejected["input_ids"]:
            return [needs | {"skipped": f"both replies are the same within {encoder.limit}"}]
        length = 2 * max(len(chosen["input_ids"]), len(rejected["input_ids"]))
        other = {"rejected_ids": rejected["input_ids"], "rejected_labels": rejected["labels"], "length": length}
        return [chosen | other | needs]

    def shown(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        sides = {"chosen": example, "rejected": _rejected(example)}
        return [(side["input_ids"], side["labels"], {"reply": name}) for name, side in sides.items()]

    def count(self, example: Example) -> int:
        return 1

    def score(self, forward: Forward, examples: Sequence[Example]) -> tuple[Tensor, list[Any]]:
        chosen, rejected = forward.next_tokens([*examples, *map(_rejected, examples)], only_summed=False)[0].chunk(2)
        reference = torch.tensor([example.get("reference", 0.0) for example in examples])
        margins = rejected - chosen - reference.to(chosen.device, non_blocking=True)
        return -functional.logsigmoid(self.beta * margins), [] if torch.is_grad_enabled() else margins.tolist()

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        return _won(prediction), 1

    def trivial(self, examples: Dataset) -> tuple[str, float] | None:
        wins = [_won(trained_tokens(example) - trained_tokens(_rejected(example))) for example in examples]
        return "preferring the longer reply", sum(wins) / len(wins)

    def exchanges(self, example: Example, prediction: Any, tokenizer: PreTrainedTokenizerBase) -> list[Exchange]:
        return super().exchanges(example, [None], tokenizer)


def _rejected(example: Example) -> Example:
    return {"input_ids": example["rejected_ids"], "labels": example["rejected_labels"]}


def _won(margin: float) -> float:
    return 0.5 if abs(margin) <= TIE else float(margin > 0)
