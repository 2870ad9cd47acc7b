"""Build the model that a job trains: whole weights, a new adapter, or an adapter that goes on."""

import importlib.util
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import gather_params_ctx
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from hf_emonavi.errors import UserError
from hf_emonavi.models import adapters, blocks
from hf_emonavi.models.base import load_weights
from hf_emonavi.recipes.job import Job
from hf_emonavi.recipes.options import LoraOptions


def build_model(job: Job) -> Any:
    options, base = job.options, job.base
    lora = options if isinstance(options, LoraOptions) else None
    dtype = options.dtype
    if dtype == "auto":
        dtype = "bfloat16" if lora and job.args.mixed_precision == "bf16" else "float32"
    extra = _four_bits(job, dtype) if lora and lora.load_in_4bit else {}
    model, fresh = load_weights(base.name, base.revision, job.corpus.labels, dtype=getattr(torch, dtype), **extra)
    heads = []
    if job.corpus.labels:
        model.config.get_text_config().pad_token_id = base.pad_token_id()  # A decoder finds a row's end by it.
        heads = _heads(model, fresh)

    if options.adapter:
        model = _load_adapter(model, options.adapter)
        if lora is None:
            model = _fold(model)
    elif lora:
        model = _new_adapter(model, lora, heads, job.stage.under, base.revision)
    blocks.freeze_others(model, options.blocks, base.block_count(), heads)
    _keep_differentiable(model)
    if not any(param.requires_grad for param in model.parameters()):
        raise UserError(f"There is no weight to train in --blocks {options.blocks}.")
    return model


def _four_bits(job: Job, dtype: str) -> dict[str, Any]:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("--load_in_4bit needs bitsandbytes: pip install '.[4bit]' in a clone.")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    device = job.args.device
    return {"quantization_config": config, "device_map": {"": "cpu" if device.type == "cpu" else device}}


def _keep_differentiable(model: Any) -> None:
    """On a CPU with AVX-512 bf16, the first evaluation would repack 4-bit layers for good, for an inference kernel."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _heads(model: Any, fresh: set[str]) -> list[str]:
    """The modules that a classifier has on top of its base, or that loading drew at random: all must be saved."""
    tops = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    return sorted({*tops, *(key.rpartition(".")[0] for key in fresh if key.partition(".")[0] not in tops)})


def _load_adapter(model: Any, folder: str) -> Any:
    try:
        loaded = PeftModel.from_pretrained(model, folder, is_trainable=True)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The adapter {folder} does not fit the model: {str(error)[:500]}") from None
    loaded.peft_config["default"].base_model_name_or_path = model.name_or_path
    return loaded


def _fold(model: Any) -> Any:
    """Add the adapter to the weights, gathering one layer at a time if ZeRO-3 has sharded them."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            with gather_params_ctx(list(layer.parameters())):
                layer.merge()
    with warnings.catch_warnings():  # This also puts a trained head in place of the original, which unload() does not.
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return model.merge_and_unload().requires_grad_(True)


def _new_adapter(model: Any, options: LoraOptions, heads: list[str], under: Path | None, revision: str | None) -> Any:
    frozen = adapters.read(under) if under else None
    if frozen:
        adapters.freeze_into(model, frozen)
    targets = options.lora_target_modules or []
    config = LoraConfig(
        task_type="SEQ_CLS" if heads else "CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        modules_to_save=list(heads) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        model = get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise UserError(f"Cannot adapt --lora_target_modules {' '.join(targets)}: {error}") from None
    if frozen and frozen.whole:  # A head is not layered: it goes on training.
        if not heads:
            raise UserError(f"A new adapter cannot lie over {under}, which replaces {next(iter(frozen.whole))}.")
        set_peft_model_state_dict(model, dict(frozen.whole))
    return model
