"""Tiny random models of the architectures that people tune. A new one is one more entry."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.1}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "vocab_size": 352}
HEADS = {**TEXT, "head_dim": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SETTINGS = {
    "llama": {**TEXT, "tie_word_embeddings": True},
    "qwen3": HEADS,
    "qwen3_moe": {**HEADS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "qwen3_5": {
        "text_config": {
            **HEADS,
            **LINEAR,
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": ROPE,
        },
        "vision_config": {**VISION, "depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    },
    "gemma3": {
        "text_config": HEADS,
        "vision_config": {**VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "mistral": HEADS,
    "phi3": {**TEXT, "original_max_position_embeddings": 128},
    "gpt_oss": {**HEADS, "num_local_experts": 4, "num_experts_per_tok": 2},
}
PROCESSOR = "preprocessor_config.json"


def sees_images(kind):
    return "vision_config" in SETTINGS[kind]


def whole_class(kind):
    return AutoModelForImageTextToText if sees_images(kind) else AutoModelForCausalLM


def save(path, kind):
    """Its EOS is not its template's end of turn, as in a base model."""
    torch.manual_seed(0)
    whole_class(kind).from_config(AutoConfig.for_model(kind, **SETTINGS[kind])).save_pretrained(path)
    tiny.make_tokenizer(tiny.CHAT_TEMPLATE).save_pretrained(path)
    if sees_images(kind):
        (path / PROCESSOR).write_text(json.dumps({"do_resize": True}))
    return path
