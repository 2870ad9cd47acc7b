"""The base model: its configuration and tokenizer first, and its weights only when all else has been checked."""

import contextlib
import copy
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import ModelCard
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedTokenizerBase,
)
from transformers.modeling_utils import set_zero3_state
from transformers.utils import CONFIG_NAME, cached_file
from transformers.utils import logging as transformers_logging

from hf_emonavi.data.digests import digest_files
from hf_emonavi.errors import UserError
from hf_emonavi.models import vision
from hf_emonavi.tasks.task import Task

AT_REVISION = " at revision "


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Report a model that cannot be found or read as the user's to fix."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} brings its own code. If you trust it, add --trust_remote_code.") from None
        raise UserError(f"Cannot load the model {name!r}: {error}") from None


@contextlib.contextmanager
def _without_load_report() -> Iterator[None]:
    """Transformers warns of a classifier's new head and of unused tensors. `load` refuses what matters."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.ERROR if level == transformers_logging.WARNING else level)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)


def locate(name: str) -> str:
    """A folder's absolute path, so that an adapter finds its base from anywhere; a Hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name


def folder_digest(folder: Path) -> str:
    """Names a model's or an adapter's folder by its content, so that it may move."""
    patterns = (CONFIG_NAME, "*.safetensors", "*_model*.bin")
    return digest_files(path for pattern in patterns for path in sorted(folder.glob(pattern)))


def same_model(one: str, other: str) -> bool:
    """Compares two identities. A folder is a Hub model if the cache here has the same files for that."""
    hub, folder = sorted((one, other), key=lambda identity: AT_REVISION not in identity)
    if one == other or AT_REVISION not in hub or AT_REVISION in folder:
        return one == other
    name, _, revision = hub.partition(AT_REVISION)
    try:
        return folder == folder_digest(
            Path(cached_file(name, CONFIG_NAME, revision=revision, local_files_only=True)).parent
        )
    except OSError:
        return False


def commit_of(identity: str | None, name: str) -> str | None:
    """The commit that a run recorded, if it was of this Hub model."""
    recorded, _, commit = (identity or "").partition(AT_REVISION)
    return commit if recorded == name else None


def in_four_bits(dtype: torch.dtype, device: Any, storage: str = "uint8") -> dict[str, Any]:
    """The settings that load a model's linear layers in NF4."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("A base in 4 bits needs bitsandbytes: pip install bitsandbytes")
    types = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": storage}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **types)
    return {"quantization_config": config, "device_map": {"": device}}


class BaseModel:
    """A Hub name or a folder. `weights` is the folder of a later stage of it, to be used in its place."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        weights: Path | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.origin, self._origin_revision = locate(name), revision
        self.name = str(weights.absolute()) if weights else self.origin
        self.revision = None if weights else revision
        self.is_local = os.path.isdir(self.name)
        self.trust_remote_code = trust_remote_code
        self._trust = {"trust_remote_code": trust_remote_code}
        if self.is_local and not Path(self.name, CONFIG_NAME).is_file():
            raise UserError(f"{self.name} has no {CONFIG_NAME}. If it is an adapter, give it as --adapter.")
        with loading(self.origin):
            self.config = AutoConfig.from_pretrained(self.name, revision=self.revision, **self._trust)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        with loading(self.origin):
            tokenizer = AutoTokenizer.from_pretrained(self.origin, revision=self._origin_revision, **self._trust)
        if not tokenizer.is_fast or not tokenizer.tokenize("a"):
            raise UserError(f"{self.origin} has no tokenizer that the tokenizers library can load.")
        return tokenizer

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.name, revision=self.revision)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    def model_class(self, task: Task, whole: bool) -> Any:
        """For some text-and-image models, the causal class holds the language model alone."""
        both = whole and task.auto == "CausalLM" and vision.sees_images(self.config)
        return AutoModelForImageTextToText if both else task.model_class()

    def load(self, task: Task, whole: bool = False, **settings: Any) -> tuple[Any, set[str]]:
        """The model, and the tensors that were drawn at random. Refuses one whose files lack any but a head's."""
        settings |= task.model_settings() | self._trust
        with loading(self.name), _without_load_report():
            model, info = self.model_class(task, whole).from_pretrained(
                self.name, revision=self.revision, output_loading_info=True, **settings
            )
        fresh = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        heads = task.heads(model, fresh)
        if fresh and not heads:
            raise UserError(f"{self.name} has no weights for {min(fresh)}, so it is no {type(model).__name__}.")
        if heads:
            model.config.get_text_config().pad_token_id = self.pad_token_id()  # A decoder finds a row's end by it.
        task.prepare(model, self.tokenizer)
        for module in model.modules():  # Or else a CPU with AVX-512 bf16 repacks 4-bit layers, for inference only.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model, fresh

    def skeleton(self, task: Task, whole: bool = False) -> Any:
        """The model with no weights, which takes no memory."""
        with loading(self.name), torch.device("meta"), set_zero3_state():  # Or else ZeRO-3 would shard it.
            return self.model_class(task, whole).from_config(copy.deepcopy(self.config), **self._trust)

    def pad_token_id(self) -> int:
        tokenizer = self.tokenizer
        return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)

    def block_count(self) -> int:
        return int(getattr(self.config.get_text_config(), "num_hidden_layers", 0))

    def licence(self) -> dict[str, str]:
        """What its card says of that, if anything."""
        try:
            data = ModelCard.load(
                cached_file(self.origin, "README.md", revision=self._origin_revision), ignore_metadata_errors=True
            ).data
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            return {}
        return {key: data[key] for key in ("license", "license_name", "license_link") if isinstance(data.get(key), str)}

    def identity(self) -> str:
        """Names the weights: a Hub model by its commit, and a folder by its content."""
        return self._identity

    @functools.cached_property
    def _identity(self) -> str:
        if self.is_local:
            return folder_digest(Path(self.name))
        with loading(self.name):
            config_file = cached_file(self.name, CONFIG_NAME, revision=self.revision)
        return f"{self.name}{AT_REVISION}{Path(config_file).parent.name}"
