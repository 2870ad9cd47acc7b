"""Which of a model's tensors should step in proportion to their size."""

from __future__ import annotations

from torch import nn

from hf_emonavi.optim import groups
from hf_emonavi.trainer.head import transformers_model


def pretrained_in_proportion(model: nn.Module) -> list[nn.Parameter]:
    """The body of a model whose matrices lie far apart in size. An adapter is new, and its size says nothing."""
    top = transformers_model(model)
    body = [] if top is None or hasattr(model, "peft_config") else list(top.base_model.parameters())
    return body if groups.far_apart([param for param in body if param.requires_grad]) else []
