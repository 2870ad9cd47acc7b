"""What the tasks share that put a head on a model, with an output for each label."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from datasets import List, Value
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.batches import Padding
from hf_emonavi.data.examples import TOKENS
from hf_emonavi.data.labels import keep_numbering, label_key
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.rows import Row
from hf_emonavi.data.sources import Source
from hf_emonavi.data.tokens import IGNORED, Encoder, Example, group_of, length_limit, shown
from hf_emonavi.errors import UserError
from hf_emonavi.models.generation import Decoding
from hf_emonavi.tasks.task import Answer, Batch, Exchange, Prompt, Task

RESPONSE_BATCH = 32
LOGITS = 'logits = model(**tokenizer("Some text.", return_tensors="pt")).logits[0].detach()'


class Labelling(Task):
    @classmethod
    def for_rows(cls, train: Source, config: Any, options: DataOptions, labels: Sequence[str]) -> Task:
        """Keeps the numbering of a head that goes on training."""
        found = labels or train.labels(as_they_are=options.regression is False)
        return cls(tuple(labels or keep_numbering(found, labels_of(config))))

    @classmethod
    def has_trained_head(cls, config: Any) -> bool:
        return any(name.endswith(f"For{cls.auto}") for name in config.architectures or ())

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        """An exact spelling wins, for a head that tells `Spam` from `spam`."""
        return {spell(label): at for spell in (label_key, str) for at, label in enumerate(self.labels)}

    def number(self, label: str) -> int:
        if (number := self._numbers.get(label, self._numbers.get(label_key(label)))) is None:
            raise UserError(f"the label {listed([label])} is not among those trained: {listed(self.labels)}.")
        return number

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        super().check(config, tokenizer, name)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UserError(f"The tokenizer of {name} has no EOS token.")
        # As in training. Padding on the left would move a row's positions.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"

    def model_settings(self) -> dict[str, Any]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return {"id2label": dict(enumerate(self.labels)), "label2id": numbers, "ignore_mismatched_sizes": True}

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        children = model.named_children()
        tops = [name for name, child in children if child is not model.base_model and [*child.parameters()]]
        return sorted({*tops, *(key.rpartition(".")[0] for key in fresh if key.partition(".")[0] not in tops)})

    def prompt_encoder(self, model: Any, tokenizer: PreTrainedTokenizerBase, decoding: Decoding) -> Encoder:
        """It cuts a prompt where training cut its rows."""
        return Encoder(tokenizer, length_limit(model.config, tokenizer, decoding.max_length, 1 << 30))

    def logits_of(self, model: Any, examples: Sequence[Example]) -> list[Tensor]:
        """For examples that have no labels."""
        pad, found = Padding(model.config.get_text_config().pad_token_id), []
        for start in range(0, len(examples), RESPONSE_BATCH):
            inputs = self.inputs(examples[start : start + RESPONSE_BATCH], pad)
            with torch.no_grad():
                found += list(
                    model(**{name: value.to(model.device) for name, value in inputs.items()}).logits.float().cpu()
                )
        return found

    def inputs(self, examples: Sequence[Example], pad: Padding) -> Batch:
        inputs = pad.inputs([example["input_ids"] for example in examples])
        if any(any(example.get("token_type_ids", ())) for example in examples):
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples], 0)
        return inputs


class Classifier(Labelling):
    """One answer for a text, or for a pair of texts. A prediction is the model's outputs."""

    auto = "SequenceClassification"
    peft_type = "SEQ_CLS"
    pipeline_tag = "text-classification"
    unit = "row"
    columns: ClassVar = {"target": List(Value("float64")), "token_type_ids": TOKENS}
    problem_type = "single_label_classification"

    def target(self, row: Row) -> dict[str, Any]:
        """The example's "target", which is a list of numbers, and any "stratum"."""
        raise NotImplementedError

    def read(self, logits: Tensor) -> Answer:
        """What one row's outputs say."""
        raise NotImplementedError

    def wanted(self, example: Example) -> str:
        """The right answer, as `read` would put it."""
        raise NotImplementedError

    def encode(self, row: Row, encoder: Encoder) -> list[Example]:
        texts = [row["text"], *filter(None, [row.get("pair")])]
        about = {"group": group_of(*texts), "asked": [shown("\n".join(texts))]}
        return [_tokens(encoder, *texts) | about | self.target(row)]

    def shown(self, example: Example) -> list[tuple[list[int], list[int], dict[str, str]]]:
        ids = example["input_ids"]
        return [(ids, [IGNORED] * len(ids), {"label": self.wanted(example)})]

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | {"problem_type": self.problem_type}

    def count(self, example: Example) -> int:
        return 1

    def collate(self, examples: Sequence[Example], pad: Padding) -> Batch:
        return self.inputs(examples, pad) | {"labels": torch.tensor([example["target"] for example in examples])}

    def predict(self, logits: Tensor, labels: Tensor) -> list[Any]:
        return [row.clone() for row in logits.cpu()]

    def right(self, example: Example, prediction: Any) -> tuple[float, float]:
        return (self.read(prediction).text == self.wanted(example), 1) if self.measure else (0, 0)

    def exchanges(self, example: Example, prediction: Any, tokenizer: PreTrainedTokenizerBase) -> list[Exchange]:
        wanted, answer = self.wanted(example), self.read(prediction).text
        return [Exchange(example["asked"][0], wanted, answer, float(answer == wanted) if self.measure else None)]

    def respond(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], decoding: Decoding
    ) -> list[Answer]:
        encoder = self.prompt_encoder(model, tokenizer, decoding)
        examples = [_tokens(encoder, prompt.text, prompt.pair) for prompt in prompts]
        if not all(example["input_ids"] for example in examples):
            raise UserError("The prompt is empty.")
        return list(map(self.read, self.logits_of(model, examples)))


def labels_of(config: Any) -> list[str]:
    return [name for _, name in sorted(config.id2label.items())]


def _tokens(encoder: Encoder, text: str, pair: str | None = None) -> Example:
    encoded, needs = encoder.within(text=text, text_pair=pair)
    return {"input_ids": encoded["input_ids"], "token_type_ids": encoded.get("token_type_ids") or [], "needs": needs}
