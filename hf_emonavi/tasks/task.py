"""What the recipes need to know of a task. A new one is a subclass in a file of its own, listed in `registry.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import transformers
from transformers import PreTrainedTokenizerBase

from hf_emonavi.data.corpus import Corpus
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.sources import Source


@dataclass(frozen=True)
class Task:
    name: ClassVar[str]  # As stored in a run's record.
    auto: ClassVar[str]  # The model is an AutoModelFor<this>.
    peft_type: ClassVar[str]
    pipeline_tag: ClassVar[str]
    unit: ClassVar[str]  # What its loss is a mean over.

    labels: tuple[str, ...] = ()

    @classmethod
    def suits(cls, kind: str, config: Any) -> bool:
        """Whether rows of this kind, and a model with this configuration, ask for the task."""
        raise NotImplementedError

    @classmethod
    def for_rows(cls, train: Source, config: Any, labels: Sequence[str]) -> "Task":
        """`labels` are those of the stage or the adapter that goes on training."""
        return cls()

    def model_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.auto}")

    def has_model_for(self, config: Any) -> bool:
        return type(config) in self.model_class()._model_mapping or self.model_class().__name__ in getattr(
            config, "auto_map", {}
        )

    def check(self, config: Any, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        """Refuse a model that cannot learn the task, and complete its tokenizer."""
        raise NotImplementedError

    def corpus(
        self,
        options: DataOptions,
        train: Source,
        held_out: Source | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        chat: bool,
    ) -> Corpus:
        """The rows as tokens. `chat` says that an earlier stage had chats."""
        raise NotImplementedError

    def model_settings(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}

    def heads(self, model: Any, fresh: set[str]) -> list[str]:
        """The modules that train whole in any recipe. `fresh` names the tensors that loading drew at random."""
        return []

    def stop_ids(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
        """The tokens that end an answer in training."""
        return []
