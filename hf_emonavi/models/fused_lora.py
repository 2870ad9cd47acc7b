"""A LoRA layer's forward pass with no temporary of the output's size. PEFT's own makes three."""

import functools
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn


def streamline_adapters(model: nn.Module, autocast: bool, fuse: bool) -> None:
    """`fuse` reads a factor without calling its module, so it is not for engines that gather weights in that call."""
    for layer in model.modules():
        if autocast and isinstance(layer, BaseTunerLayer):
            layer.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, and autocast copy it back.
        if fuse and type(layer) is lora.Linear and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name, *others = layer.active_adapters
    unusual = args or kwargs or others or layer.disable_adapters or layer.merged or layer.lora_variant
    if unusual or name not in layer.lora_A or layer.lora_B[name].bias is not None:
        return lora.Linear.forward(layer, x, *args, **kwargs)
    rows = x.flatten(0, -2)
    down, up = layer.lora_A[name], layer.lora_B[name].weight
    if not torch.is_autocast_enabled(x.device.type) and rows.dtype != up.dtype:  # PEFT adds these in fp32.
        return lora.Linear.forward(layer, x)
    result = layer.base_layer(rows)
    low = down(layer.lora_dropout[name](rows)).to(result.dtype)
    return result.addmm_(low, up.to(result.dtype).T, alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])
