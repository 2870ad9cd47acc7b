"""Text-and-image models. The recipes train their language model, and keep the rest as it is."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import cached_file

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def sees_images(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and getattr(config, "vision_config", None) is not None


def language_model(model: Any) -> Any:
    return model.get_decoder() if sees_images(model.config) else model


def other_parts(model: Any) -> list[str]:
    """The names of the modules that no text passes through."""
    if not sees_images(model.config):
        return []
    used = {*language_model(model).modules(), *(child for child in model.children() if child is not model.base_model)}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return [prefix + name for name, child in model.base_model.named_children() if child not in used]


def text_view(whole: Any) -> Any:
    """The model as `AutoModelForCausalLM` would load it, sharing the modules of `whole`."""
    with torch.device("meta"):
        view = AutoModelForCausalLM.from_config(whole.config)
    if type(view) is type(whole):
        return whole
    setattr(view, view.base_model_prefix, whole.get_decoder())
    view.set_output_embeddings(whole.get_output_embeddings())
    view.name_or_path = whole.name_or_path
    return view.train(whole.training)


def copy_processor(name: str, revision: str | None, destination: Path) -> None:
    """As files: loading a processor would need the image libraries."""
    for file in PROCESSOR_FILES:
        if found := cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(found, destination / file)
