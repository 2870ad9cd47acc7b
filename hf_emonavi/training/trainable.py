"""Build the model that a job trains: whole weights, a new adapter, or an adapter that goes on."""

import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from hf_emonavi.data.examples import column
from hf_emonavi.engines import fit
from hf_emonavi.engines.hardware import weights_dtype
from hf_emonavi.errors import UserError
from hf_emonavi.models import adapted, adapters, blocks, frozen, stopping, vision
from hf_emonavi.models.base import in_four_bits
from hf_emonavi.models.fused_lora import streamline_adapters
from hf_emonavi.runs.trained import needs_fp32
from hf_emonavi.tasks.heads import Labelling
from hf_emonavi.training import standardising
from hf_emonavi.training.job import Job
from hf_emonavi.training.options import LoraOptions

logger = logging.getLogger(__name__)


def build_model(job: Job, checkpoint: Path | None = None) -> Any:
    """With a `checkpoint`, the model has the tensors that were saved there."""
    options, base = job.options, job.base
    lora = options if isinstance(options, LoraOptions) else None
    _check_room(job, lora)
    has_head = isinstance(job.task, Labelling) and job.task.has_trained_head(base.config)
    exact = (has_head or job.earlier_adapter) and needs_fp32(base, job.task)
    dtype = getattr(torch, weights_dtype(options.dtype, lora is not None, "no" if exact else job.args.mixed_precision))
    extra = _four_bits(job, lora, dtype) if lora and lora.load_in_4bit else {}
    extra["attn_implementation"] = options.attn_implementation
    model, fresh = base.load(job.task, _is_whole(job, checkpoint), dtype=dtype, **extra)
    heads = job.task.heads(model, fresh)
    if fresh and has_head and not job.earlier_adapter:
        counts = base.config.num_labels, len(job.task.labels)
        logger.warning("The trained head has %d outputs and the data needs %d, so a new one takes its place.", *counts)
    stopping.settle_generation(model, job.stop_ids(), int(column(job.corpus.train, "length").max()))
    others = vision.other_parts(model)
    if not options.adapter:  # An adapter may bring rows for its own tokens.
        _check_tokens(model, job)
    _check_saving(model, job)

    if options.adapter:
        loaded = adapted.load_adapter(model, Path(options.adapter), trainable=True)
        model = loaded if lora else adapted.fold(model, loaded).requires_grad_(True)
    elif lora:
        model = _layer_adapter(model, job, lora, heads, checkpoint)
    if not lora:
        for name in others:
            model.get_submodule(name).requires_grad_(False)
    blocks.freeze_others(model, options.blocks, base.block_count(), heads)
    if not any(param.requires_grad for param in model.parameters()):
        raise UserError(f"There is no weight to train in --blocks {options.blocks}.")
    if job.earlier_adapter or not fresh:
        standardising.convert_head(model, job.task, base, job.earlier_adapter)
    _ready_for_training(model, job)
    return model


def _check_room(job: Job, lora: LoraOptions | None) -> None:
    if not job.engine.holds_optimizer:  # One that does may keep its state elsewhere.
        fit.require_fit(_need(job, lora), job.base.origin, job.args.device, job.engine.shards)


def _need(job: Job, lora: LoraOptions | None) -> fit.Need:
    count = job.base.block_count()
    share = 1 if job.options.blocks == "all" else len(blocks.choose(job.options.blocks, count)) / count / 2
    rank, four_bits = (lora.lora_r, lora.load_in_4bit) if lora else (None, False)
    return fit.Need(job.skeleton(), job.options.dtype, job.args.mixed_precision, rank, four_bits, share, job.optimizer)


def _is_whole(job: Job, checkpoint: Path | None) -> bool:
    """Whether a text-and-image model is loaded with its vision. A new adapter is for `AutoPeftModelForCausalLM`."""
    if not vision.sees_images(job.base.config):
        return False
    if isinstance(job.options, LoraOptions):
        return job.earlier_adapter is not None and adapted.is_for_whole_model(job.earlier_adapter)
    if checkpoint and (checkpoint / "config.json").is_file():
        return vision.sees_images(
            AutoConfig.from_pretrained(checkpoint, trust_remote_code=job.options.trust_remote_code)
        )
    return True


def _check_tokens(model: Any, job: Job) -> None:
    tokenizer, rows = job.base.tokenizer, model.config.get_text_config().vocab_size
    if len(tokenizer) > rows:
        for examples in (job.corpus.train, job.corpus.held_out):
            if (highest := max(map(max, examples["input_ids"]))) >= rows:
                token = tokenizer.convert_ids_to_tokens(highest)
                raise UserError(f"The data has the token {token!r}, for which {job.base.name} has no embedding.")


def _check_saving(model: Any, job: Job) -> None:
    """Find now what would otherwise fail at the first checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"The configuration of {job.base.name} could not be saved after training: {error}"
            ) from None


def _four_bits(job: Job, lora: LoraOptions, dtype: torch.dtype) -> dict[str, Any]:
    device, sharded = job.args.device, job.engine.sharded
    # Weights are quantized before they are sharded: on the host, which is slower, if they do not fit one GPU.
    on_host = device.type == "cpu" or (sharded and _need(job, lora).for_weights() > fit.USABLE * fit.capacity(device))
    # Only floats are sharded. On CUDA, 16-bit ones are copied through float32, which changes codes that spell a NaN.
    return in_four_bits(dtype, "cpu" if on_host else device, "float32" if sharded else "uint8")


def _ready_for_training(model: Any, job: Job) -> None:
    args = job.args
    if args.fp16 and job.options.dtype == "auto":  # The loss scaler refuses gradients in fp16, such as a head's.
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data = weight.data.float()
    # A vision tower or an idle expert gets no gradient. Otherwise DDP may skip its search for such weights.
    idle = any(
        "expert" in name or "pooler" in name for name, weight in model.named_parameters() if weight.requires_grad
    )
    if args.ddp_find_unused_parameters is None and not (
        idle or model.config.sub_configs or model.config.is_encoder_decoder
    ):
        args.ddp_find_unused_parameters = False
    if job.task.needs_reference:  # The reference had no dropout, so with any the model would differ from it at once.
        _stop_dropout(model)
    streamline_adapters(model, args.mixed_precision != "no", fuse=not (job.engine.sharded or args.torch_compile))


def _stop_dropout(model: Any) -> None:
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or isinstance(module, torch.nn.Dropout)):
                setattr(module, name, 0.0)


def _layer_adapter(model: Any, job: Job, options: LoraOptions, heads: list[str], checkpoint: Path | None) -> Any:
    """A new adapter, over the frozen one of the earlier stages if there is one."""
    under = adapters.read(job.stage.under, job.skeleton) if job.stage.under else None
    if checkpoint and adapters.is_adapter(checkpoint):
        saved = adapters.read_config(checkpoint)
        extra = {key: saved.get(key) for key in ("trainable_token_indices", "exclude_modules")}
    elif under:
        extra = {"trainable_token_indices": under.config.get("trainable_token_indices")}
    else:
        extra = {"trainable_token_indices": _tokens_to_train(model, job, options)}
    places = frozen.places(model, under) if under else {}
    model = new_adapter(model, job, options, heads, under, **extra)
    if under:
        frozen.add_updates(places, under)
        set_peft_model_state_dict(model, adapters.replacements(under))  # These are not layered: they go on training.
    return model


def _tokens_to_train(model: Any, job: Job, options: LoraOptions) -> dict[str, list[int]] | None:
    """An adapter cannot learn a token that its base cannot tell from others, unless the token's rows train too."""
    eos = stopping.eos_ids(job.base.generation_config())
    tokens = stopping.untrained_tokens(model, job.base.tokenizer, job.corpus.train, eos) if job.is_chat() else []
    if not set(job.stop_ids()).intersection(tokens):  # Only then, as some servers cannot load such an adapter.
        return None
    tokens = sorted({*tokens, *eos[:1]})  # The EOS follows the end of turn, and may be a blank padding row.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    names = [name for name, module in model.named_modules() if module in (embedding, head)]
    asked = [*(options.lora_target_modules or []), *(options.modules_to_save or [])]
    if any(_matches(name, target) for name in names for target in asked):
        return None
    shown = ", ".join(job.base.tokenizer.convert_ids_to_tokens(tokens))
    logger.info("The base has never learned its end of turn, so the adapter also trains the embeddings of %s.", shown)
    return {name: tokens for name, module in model.named_modules() if module in ends}


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def new_adapter(
    model: Any, job: Job, options: LoraOptions, heads: list[str], under: adapters.Adapter | None, **extra: Any
) -> Any:
    targets = options.lora_target_modules or []
    saved = [*heads, *(options.modules_to_save or []), *((under and under.config.get("modules_to_save")) or [])]
    names = [name for name, _ in model.named_modules()]
    for target in options.modules_to_save or []:
        if not any(_matches(name, target) for name in names):
            raise UserError(f"--modules_to_save {target} matches no module of {job.base.name}.")
    if others := vision.other_parts(model):
        extra.setdefault("exclude_modules", rf"({'|'.join(map(re.escape, others))})(\..*)?")
    config = LoraConfig(
        task_type=job.task.peft_type,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        use_dora=bool(options.use_dora),
        use_rslora=bool(options.use_rslora),
        target_modules="all-linear" if targets == ["all-linear"] else list(targets),
        modules_to_save=list(dict.fromkeys(saved)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **extra,
    )
    try:
        model = get_peft_model(model, config, revision=job.base.revision)
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot adapt --lora_target_modules {' '.join(targets)}: {error}") from None
    for target in targets if targets != ["all-linear"] else ():
        if not _is_adapted(model, target):
            raise UserError(f"--lora_target_modules {target} matches no layer of {job.base.name} that can be adapted.")
    return model


def _is_adapted(model: Any, target: str) -> bool:
    if any(_matches(name, target) for name in model.targeted_module_names):
        return True
    # PEFT renames the layers of fused experts: `up_proj` becomes the parameter `gate_up_proj`.
    parts = set(target.rpartition(".")[2].split("_"))
    fused = (set(re.split(r"[._]", name)) for name in model.targeted_parameter_names)
    return any(parts <= words or parts <= {"w1", "w2", "w3"} for words in fused)
