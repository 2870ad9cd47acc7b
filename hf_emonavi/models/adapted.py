"""A base model with an adapter on it: load the two so that nothing is left out, and fold them into one."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import TrainableTokensWrapper
from peft.utils.integrations import gather_params_ctx
from safetensors import SafetensorError
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters, vision

logger = logging.getLogger(__name__)

# How far a fold may move a typical position's logits, relative to their spread. In 16 bits that is rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
PROBE_TOKENS = 16


def is_for_whole_model(folder: Path) -> bool:
    """Whether the adapter names the layers as a whole text-and-image model does."""
    return any(".language_model." in name for name in adapters.tensors(folder))


def load_adapter(model: Any, folder: Path, trainable: bool = False) -> Any:
    """Refuses an adapter unless each of its tensors has a place, and each place a tensor."""
    base = model.name_or_path
    if vision.sees_images(model.config) and not is_for_whole_model(folder):
        model = vision.text_view(model)
    _make_room_for_tokens(model, folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found missing adapter keys|.*tie_word_embeddings")
            loaded = PeftModel.from_pretrained(model, str(folder), is_trainable=trainable)
            report = loaded.load_adapter(str(folder), "default", is_trainable=trainable)
    except (ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise UserError(f"The adapter {folder} does not fit the model {base}: {str(error)[:500]}") from None
    if odd := [*report.unexpected_keys, *report.missing_keys]:
        raise UserError(f"The adapter {folder} does not fit the model {base}: only one has {odd[0]}.")
    loaded.peft_config["default"].base_model_name_or_path = base
    return loaded


def _make_room_for_tokens(model: Any, folder: Path) -> None:
    """An adapter that added tokens holds the larger embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    saved = [
        len(tensor) for key, tensor in adapters.tensors(folder).items() if f"{name}." in key and "lora_" not in key
    ]
    if max(saved, default=0) > embedding.num_embeddings:
        model.resize_token_embeddings(max(saved), mean_resizing=False)


def dequantized(model: Any, dtype: torch.dtype, name: str) -> Any:
    """The same weights as plain numbers."""
    try:
        return model.dequantize(dtype)
    except NotImplementedError:
        raise UserError(
            f"{name} is quantized in a way that Transformers cannot undo, so nothing can be folded into it."
        ) from None


def fold(base: Any, adapted: Any) -> Any:
    """Add the adapter to the weights of `base`, and check that its logits are those of `adapted`."""
    checked = not is_deepspeed_zero3_enabled()  # Which has no whole layer until it trains.
    before = _logits(adapted) if checked else None
    inner = adapted.get_base_model()
    _untie(inner)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            with gather_params_ctx(list(layer.parameters())):
                layer.merge()
    with warnings.catch_warnings():  # This also puts a trained head in place of the original, which unload() does not.
        warnings.filterwarnings("ignore", "All adapters are already merged|.*tie_word_embeddings|.*tied")
        adapted.merge_and_unload()
    if inner is not base:
        base.set_output_embeddings(inner.get_output_embeddings())
    _settle_tie(base)
    if before is not None:
        after = _logits(base)
        spread = before.std(correction=0).clamp(min=1e-3) if before.numel() > 1 else before.abs().max().clamp(min=1)
        # The median, since rounding can send a token to another expert.
        error = float(((after - before).square().mean(-1).sqrt() / spread).median())
        if not error <= TOLERANCE[base.dtype]:
            raise UserError(f"Folding this adapter changes the model's logits by {error:.1%}, so it is not folded.")
    return base


def _logits(model: Any) -> torch.Tensor:
    ids = torch.arange(PROBE_TOKENS, device=model.device)[None] + 3
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    training = model.training
    with torch.no_grad():
        logits: torch.Tensor = model.eval()(**inputs).logits.float()
    model.train(training)
    return logits


def _untie(model: Any) -> None:
    """Give the output layer its own copy of a shared weight, if either use of it is adapted."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or not any(isinstance(end, LoraLayer) for end in ends):
        return
    embedding, head = (
        end.get_base_layer() if isinstance(end, LoraLayer) else getattr(end, "original_module", end) for end in ends
    )
    if head.weight is embedding.weight and not isinstance(ends[1], TrainableTokensWrapper):
        if is_deepspeed_zero3_enabled():
            raise UserError("ZeRO-3 cannot fold an adapter on tied embeddings. Use `emonavi merge --fold` first.")
        head.weight = torch.nn.Parameter(embedding.weight.detach().clone())


def _settle_tie(model: Any) -> None:
    """Weights that have come to differ must not be tied again when they are loaded."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
