"""Load the base model's configuration, tokenizer and weights, and add the adapter."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME, cached_file

from hf_emonavi.data.digests import digest_files
from hf_emonavi.data.errors import UserError
from hf_emonavi.recipes.options import LoraOptions, Options

DEFAULT_MAX_LENGTH = 1024


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Report a model that cannot be found or read as the user's to fix."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model {name!r}: {error}") from None


class BaseModel:
    """The model to fine-tune. Creating it fetches the configuration and tokenizer, but no weights."""

    def __init__(self, options: Options) -> None:
        self.options = options
        name = os.path.expanduser(options.model_name_or_path)
        self.is_local = os.path.isdir(name)
        # An adapter stores this name, and must find its base from any working directory.
        self.name = os.path.abspath(name) if self.is_local else name
        if self.is_local and not Path(name, CONFIG_NAME).is_file():
            raise UserError(f"{name} is not a whole model: it has no {CONFIG_NAME}.")
        with loading(name):
            self.config = AutoConfig.from_pretrained(self.name, revision=options.model_revision)
            _require_causal(self.config, name)
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.name, revision=options.model_revision
            )
        if not self.tokenizer.is_fast or self.tokenizer.eos_token is None or not self.tokenizer.tokenize("a"):
            raise UserError(f"{name} needs a tokenizer that the tokenizers library can load, with an EOS token.")

    def max_length(self) -> int:
        """The length limit for examples."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        wanted = self.options.max_length
        if wanted is None:
            return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
        if limit and wanted > limit:
            raise UserError(f"--max_length {wanted} is above the model's limit of {limit} tokens.")
        return wanted

    def identity(self) -> str:
        """Names the weights: a Hub model by its commit, and a folder by its content, so that it may move."""
        if self.is_local:
            patterns = (CONFIG_NAME, "*.safetensors", "pytorch_model*.bin")
            return digest_files(path for pattern in patterns for path in sorted(Path(self.name).glob(pattern)))
        with loading(self.name):
            config_file = cached_file(self.name, CONFIG_NAME, revision=self.options.model_revision)
        return f"{self.name} at revision {Path(config_file).parent.name}"

    def load(self, args: TrainingArguments) -> Any:
        """The model to train: with a fresh adapter for LoRA, and whole otherwise."""
        options = self.options
        dtype = options.dtype
        if dtype == "auto":
            dtype = "bfloat16" if isinstance(options, LoraOptions) and args.mixed_precision == "bf16" else "float32"
        with loading(self.name):
            model = AutoModelForCausalLM.from_pretrained(
                self.name, revision=options.model_revision, dtype=getattr(torch, dtype)
            )
        if not isinstance(options, LoraOptions):
            return model
        targets = options.lora_target_modules
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=options.lora_dropout,
            target_modules="all-linear" if targets == ["all-linear"] else targets,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        try:
            return get_peft_model(model, config, revision=options.model_revision)
        except ValueError as error:
            raise UserError(f"Cannot adapt --lora_target_modules {' '.join(targets)}: {error}") from None


def _require_causal(config: Any, name: str) -> None:
    # An encoder such as BERT loads as a causal model too, and would then see the tokens it is to predict.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or encoder:
        raise UserError(f"{name} is a {config.model_type} model. The recipes train causal language models only.")
