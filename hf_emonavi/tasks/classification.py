"""Texts with one label each."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.corpus import Corpus, build_corpus
from hf_emonavi.data.labels import keep_numbering
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source
from hf_emonavi.errors import UserError
from hf_emonavi.tasks.task import Task


class Classification(Task):
    name = "classification"
    auto = "SequenceClassification"
    peft_type = "SEQ_CLS"
    pipeline_tag = "text-classification"
    unit = "row"

    @classmethod
    def suits(cls, kind: str, config: Any) -> bool:
        return kind == "labelled"

    @classmethod
    def for_rows(cls, train: Source, config: Any, labels: Sequence[str]) -> Task:
        """Keeps the numbering of a classifier that goes on training."""
        labels = labels or keep_numbering(train.labels(), [name for _, name in sorted(config.id2label.items())])
        if len(labels) < 2:
            raise UserError(
                f"{train.name}: every row has the label {labels[0]!r}. For plain text, give --text_column alone."
            )
        return cls(tuple(labels))

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        if not self.has_model_for(config):
            raise UserError(f"{name} is a {config.model_type} model, of which Transformers has no classifier.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UserError(f"The tokenizer of {name} has no EOS token.")

    def corpus(
        self,
        options: DataOptions,
        train: Source,
        held_out: Source | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        chat: bool,
    ) -> Corpus:
        return build_corpus(train, held_out, tokenizer, max_length, self.labels, options.shard_of())

    def model_settings(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": "single_label_classification",
            "ignore_mismatched_sizes": True,
        }

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        children = model.named_children()
        tops = [name for name, child in children if child is not model.base_model and [*child.parameters()]]
        return sorted({*tops, *(key.rpartition(".")[0] for key in fresh if key.partition(".")[0] not in tops)})
