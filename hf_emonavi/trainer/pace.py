"""Finding the tensors of a model whose steps should be in proportion to their size."""

from __future__ import annotations

from torch import nn

from hf_emonavi.trainer.head import transformers_model

# Adafactor pretrained these with such steps, which left their tensors hundreds of times apart in size.
_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5")


def pretrained_in_proportion(model: nn.Module) -> list[nn.Parameter]:
    """The pretrained body of such a model. An adapter's tensors are new, and their size says nothing."""
    top = transformers_model(model)
    if top is None or top.config.model_type not in _MODEL_TYPES or hasattr(model, "peft_config"):
        return []
    return list(top.base_model.parameters())
