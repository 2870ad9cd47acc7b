"""Pairs of a chosen and a rejected reply, learned by direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset, Value
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.corpus import Corpus
from hf_emonavi.data.examples import TOKENS, encode_rows
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import Encoder, tokenizer_digest
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import SAMPLES
from hf_emonavi.tasks.causal import Causal, reply_losses
from hf_emonavi.tasks.chat import settle_template
from hf_emonavi.tasks.task import Example, Findings, Task, with_notes

BETA = 0.1
TIE = 1e-3  # A smaller margin is rounding, and counts as half right.


class Preference(Causal):
    """The reference is the model before training. Its verdict on each pair is noted once, so no second one is held."""

    name = "preference"
    title = "preferred replies (DPO)"
    unit = "pair"
    plain_loss = False
    needs_whole_model = True

    @classmethod
    def suits(cls, train: Source, config: Any, options: DataOptions) -> bool:
        return train.kind() == "preference"

    def examples(
        self, source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int, options: DataOptions
    ) -> Dataset:
        settle_template(options, source, tokenizer, chat=True)
        encoder, limit = Encoder(tokenizer, max_length, (), True), f"--max_length {max_length}"

        def encode(row: Row) -> dict[str, Any]:
            sides = [list(encoder.encode(row | {"messages": row[side]})) for side in ("messages", "rejected")]
            if any(len(side) > 1 for side in sides):
                raise UserError("the chat template renders this reply as several sequences, and a pair needs one each.")
            (chosen,), (rejected,) = sides
            if not (chosen["input_ids"] and rejected["input_ids"]):
                return {"remark": f"left out, as {limit} cuts off a whole reply"}
            if chosen["input_ids"] == rejected["input_ids"]:
                return {"remark": f"left out, as both replies are the same within {limit}"}
            return {name: chosen[name] for name in ("input_ids", "labels", "group")} | {
                "rejected_ids": rejected["input_ids"],
                "rejected_labels": rejected["labels"],
                "beta": options.dpo_beta or BETA,
                "length": 2 * max(chosen["length"], rejected["length"]),
                "remark": f"cut at {limit}" * (max(chosen["needs"], rejected["needs"]) > max_length),
            }

        columns = {"rejected_ids": TOKENS, "rejected_labels": TOKENS, "beta": Value("float64")}
        return encode_rows(
            source, encode, columns, [self.name, tokenizer_digest(tokenizer), max_length, options.dpo_beta]
        )

    def corpus(self, *args: Any, **kwargs: Any) -> Corpus:
        return Task.corpus(self, *args, **kwargs)

    def sequences(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        sides = {"chosen": ("input_ids", "labels"), "rejected": ("rejected_ids", "rejected_labels")}
        return [(example[ids], example[labels], {"reply": side}) for side, (ids, labels) in sides.items()]

    def notes(self, model: Any, examples: Dataset, pad: int) -> dict[str, list[float]]:
        margins = self.scored(model, with_notes(examples, {"reference": [0.0] * len(examples)}), pad)[1]
        assert margins is not None
        return {"reference": margins.tolist()}

    def count(self, example: Example) -> int:
        return 1

    def score(self, model: Any, examples: Sequence[Example], pad: int) -> tuple[Tensor, Tensor | None]:
        """The output is by how much more than the reference the model prefers the chosen reply, in log odds."""
        ids = [one[side] for side in ("input_ids", "rejected_ids") for one in examples]
        labels = [one[side] for side in ("labels", "rejected_labels") for one in examples]
        chosen, rejected = reply_losses(model, ids, labels, pad).chunk(2)
        reference, beta = (chosen.new_tensor([one[name] for one in examples]) for name in ("reference", "beta"))
        margins = rejected - chosen - reference
        return -functional.logsigmoid(beta * margins), margins.detach()

    def findings(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, examples: Dataset, pad: int, answers: int
    ) -> Findings:
        margins = self.scored(model, examples, pad)[1]
        assert margins is not None
        wins = (margins.sign() * (margins.abs() > TIE) + 1) / 2
        samples = super().findings(model, tokenizer, examples, pad, min(answers, SAMPLES)).samples
        return Findings({"preference_accuracy": float(wins.mean())}, samples=samples)
