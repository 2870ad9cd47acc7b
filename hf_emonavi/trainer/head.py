"""Finding a classifier's output layer, which gets an automatic rate of its own."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedModel

from hf_emonavi.optim import EmoNavi

_TASKS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")


def transformers_model(model: nn.Module) -> PreTrainedModel | None:
    """The outermost Transformers model, from within any wrappers."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def output_layer(model: nn.Module) -> nn.Linear | None:
    """The last linear layer that a task has put on top of a Transformers model."""
    top = transformers_model(model)
    if top is None or not any(task in cls.__name__ for cls in type(top).__mro__ for task in _TASKS):
        return None
    body = set(top.base_model.modules())
    # PEFT trains a copy of the head, and keeps that after the original.
    layers = [
        module
        for name, module in top.named_modules()
        if isinstance(module, nn.Linear) and module not in body and "lora_" not in name
    ]
    return layers[-1] if layers else None


def split_off(optimizer: EmoNavi, model: nn.Module) -> None:
    """Move the output layer of a new optimizer's model into groups of its own, unless nothing else is trained."""
    layer = output_layer(model)
    head = {param for param in layer.parameters(recurse=False) if param.requires_grad} if layer else set()
    if not (layer and head) or all(param in head for group in optimizer.param_groups for param in group["params"]):
        return
    groups = [
        {**group, "head": is_head, "params": [param for param in group["params"] if (param in head) == is_head]}
        for is_head in (False, True)
        for group in optimizer.param_groups
    ]
    optimizer.param_groups[:] = [group for group in groups if group["params"]]
    optimizer.set_classes(layer.out_features)
