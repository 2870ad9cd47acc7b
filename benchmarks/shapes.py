"""The tensors of some Llamas, and of their LoRA adapters, by name."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

RANK = 16
Shapes = dict[str, tuple[int, ...]]


class Llama(NamedTuple):
    vocabulary: int
    tied: bool
    hidden: int
    key: int
    mlp: int
    blocks: int


# SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B, and one for rehearsals.
MODELS = {
    "tiny": Llama(96, True, 64, 64, 72, 1),
    "135M": Llama(49152, True, 576, 192, 1536, 30),
    "1B": Llama(128256, True, 2048, 512, 8192, 16),
    "8B": Llama(128256, False, 4096, 1024, 14336, 32),
}


def shapes_of(model: str, blocks: int | None = None) -> tuple[Shapes, Shapes]:
    """Those of LoRA and of the whole model."""
    vocabulary, tied, hidden, key, mlp, usual = MODELS[model]
    linear = [(hidden, hidden)] * 2 + [(key, hidden)] * 2 + [(mlp, hidden)] * 2 + [(hidden, mlp)]
    lora: Shapes = {}
    full: Shapes = dict.fromkeys(["embedding", "output"][: 1 if tied else 2], (vocabulary, hidden))
    for block in range(blocks or usual):
        for layer, (rows, columns) in enumerate(linear):
            lora |= {f"{block}.{layer}.lora_A": (RANK, columns), f"{block}.{layer}.lora_B": (rows, RANK)}
            full[f"{block}.{layer}"] = (rows, columns)
        full |= {f"{block}.norm{number}": (hidden,) for number in range(2)}
    return lora, full | {"norm": (hidden,)}


def llama(model: str, lora: bool) -> Any:
    """With random weights: in float32, or in bf16 under float32 adapters."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    vocabulary, tied, hidden, key, mlp, blocks = MODELS[model]
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": blocks}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": key // 64}
    config = LlamaConfig(tie_word_embeddings=tied, use_cache=False, **sizes, **heads)
    # Torch's fused attention has a slow backward pass in bf16 on a CPU.
    attention = "eager" if torch.get_default_device().type == "cpu" else "sdpa"
    net = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16 if lora else torch.float32, attn_implementation=attention
    )
    return get_peft_model(net, LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")) if lora else net


def as_trainer_groups(params: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    """Trainer keeps the norms apart, as they take no decay."""
    groups = ([item for item in params.items() if item[1].ndim == axes] for axes in (2, 1))
    return [{"params": group} for group in groups if group]
