"""The base model: its configuration and tokenizer first, and its weights only when all else has been checked."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto as auto
from transformers.utils import CONFIG_NAME, cached_file

from hf_emonavi.data.digests import digest_files
from hf_emonavi.errors import UserError

DEFAULT_MAX_LENGTH = 1024


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Report a model that cannot be found or read as the user's to fix."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load the model {name!r}: {error}") from None


def locate(name: str) -> str:
    """A folder's absolute path, so that an adapter finds its base from anywhere; a Hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name


def folder_digest(folder: Path) -> str:
    """Names a model's or an adapter's folder by its content, so that it may move."""
    patterns = (CONFIG_NAME, "*.safetensors", "*_model*.bin")
    return digest_files(path for pattern in patterns for path in sorted(folder.glob(pattern)))


def load_weights(name: str, revision: str | None, labels: Sequence[str], **settings: Any) -> tuple[Any, set[str]]:
    """A causal model, or a classifier if there are labels, and the names of the tensors that were drawn at random."""
    if labels:
        settings |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: number for number, label in enumerate(labels)},
            "problem_type": "single_label_classification",
            "ignore_mismatched_sizes": True,
        }
    kind = AutoModelForSequenceClassification if labels else AutoModelForCausalLM
    with loading(name):
        model, info = kind.from_pretrained(name, revision=revision, output_loading_info=True, **settings)
    return model, {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}


class BaseModel:
    """The model to train. `weights` is the folder of a later stage of it, to be used in its place."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        classify: bool,
        weights: Path | None = None,
        max_length: int | None = None,
    ) -> None:
        self.origin = locate(name)
        self.name = str(weights.absolute()) if weights else self.origin
        self.revision = None if weights else revision
        self.is_local = os.path.isdir(self.name)
        self._max_length = max_length
        if self.is_local and not Path(self.name, CONFIG_NAME).is_file():
            raise UserError(f"{self.name} has no {CONFIG_NAME}. If it is an adapter, give it as --adapter.")
        with loading(self.origin):
            self.config = AutoConfig.from_pretrained(self.name, revision=self.revision)
            _check_kind(self.config, self.origin, classify)
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(self.origin, revision=revision)
        if not self.tokenizer.is_fast or not self.tokenizer.tokenize("a"):
            raise UserError(f"{self.origin} has no tokenizer that the tokenizers library can load.")
        if classify and self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if (self.tokenizer.pad_token if classify else self.tokenizer.eos_token) is None:
            raise UserError(f"The tokenizer of {self.origin} has no EOS token.")

    def pad_token_id(self) -> int:
        tokenizer = self.tokenizer
        return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)

    def block_count(self) -> int:
        return int(getattr(self.config.get_text_config(), "num_hidden_layers", 0))

    def max_length(self) -> int:
        """The length limit for examples."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        if limit - 2 == self.tokenizer.model_max_length:  # RoBERTa's first two positions are not for tokens.
            limit -= 2
        if self._max_length is None:
            return min(DEFAULT_MAX_LENGTH, limit) if limit > 0 else DEFAULT_MAX_LENGTH
        if 0 < limit < self._max_length:
            raise UserError(f"--max_length {self._max_length} is above the model's limit of {limit} tokens.")
        return self._max_length

    def identity(self) -> str:
        """Names the weights: a Hub model by its commit, and a folder by its content."""
        if self.is_local:
            return folder_digest(Path(self.name))
        with loading(self.name):
            config_file = cached_file(self.name, CONFIG_NAME, revision=self.revision)
        return f"{self.name} at revision {Path(config_file).parent.name}"


def _check_kind(config: Any, name: str, classify: bool) -> None:
    # An encoder such as BERT loads as a causal model too, and would then see the tokens it is to predict.
    encoder = type(config) in auto.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if classify and type(config) not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"{name} is a {config.model_type} model, of which Transformers has no classifier.")
    if not classify and (type(config) not in auto.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or encoder):
        raise UserError(
            f"{name} is a {config.model_type} model. On chats and texts, the recipes train causal language models "
            "only. To classify, name the labels with --label_column."
        )
