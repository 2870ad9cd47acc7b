"""Build the `TrainingArguments` of a recipe, to suit the hardware."""

import logging
import os
from typing import Any

import torch
from transformers import TrainingArguments

from hf_emonavi.engines.choice import sharding_requested
from hf_emonavi.engines.hardware import chose_precision, gpu_has_bf16
from hf_emonavi.errors import UserError, require_at_least
from hf_emonavi.trainer import is_emonavi, mark_as_set, resolve
from hf_emonavi.training.options import CHANGED_DEFAULTS, default_output_dir

logger = logging.getLogger(__name__)

# The settings that the recipes cannot honour, with the value that each must keep and why.
FIXED = {
    "save_only_model": (False, "a checkpoint without the optimizer cannot be continued"),
    "save_on_each_node": (False, "all nodes must share --output_dir"),
    "enable_jit_checkpoint": (False, "the recipes already save on SIGTERM"),
    "restore_callback_states_from_checkpoint": (False, "the recipes restore their own state"),
    "auto_find_batch_size": (False, "a changed batch size would lose the place in the data"),
    "batch_eval_metrics": (False, "the held-out loss is a mean over all tokens"),
    "average_tokens_across_devices": (True, "the loss is a mean over the tokens of all processes"),
    "greater_is_better": (False, "a higher --metric and a lower loss are always the better"),
}
# The validator does what these ask for, in Trainer's place.
VALIDATED = ("load_best_model_at_end", "metric_for_best_model", "eval_strategy", "eval_steps", "eval_on_start")
# `hub.py` uploads the result. Trainer would upload the whole folder, and pickle the token into each checkpoint.
UPLOAD = ("push_to_hub", "hub_token")


def build_arguments(recipe: str, given: dict[str, Any]) -> TrainingArguments:
    """The arguments for what the user gave. This also joins the process group."""
    _check(given)
    values = {**CHANGED_DEFAULTS, "output_dir": default_output_dir(recipe), **given}
    values = {key: value for key, value in values.items() if key not in (*VALIDATED, *UPLOAD)}
    # With buffers broadcast in a forward pass, processes could not make different numbers of micro-batches.
    values.setdefault("ddp_broadcast_buffers", False)
    if not torch.accelerator.is_available():
        values.setdefault("dataloader_pin_memory", False)
        # Without use_cpu, the processes of a CPU launch would each train alone.
        values.setdefault("use_cpu", not sharding_requested(given))
    elif values.get("dataloader_pin_memory", True):
        values.setdefault("accelerator_config", {"non_blocking": True})  # Or else sending a batch waits for the device.
    if not chose_precision(given) and not values.get("use_cpu") and gpu_has_bf16():
        values["bf16"] = True
    try:
        args = TrainingArguments(**values)
        mark_as_set(args, given)
        if is_emonavi(args.optim):
            resolve(args)
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from None
    if args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size)):
        raise UserError("The launched processes did not form a group. On a CPU, only DDP with --use_cpu forms one.")
    if args.n_gpu > 1:
        logger.info("Using one of %d GPUs. The emonavi command and `accelerate launch` use them all.", args.n_gpu)
        args._n_gpu = 1  # Trainer would fall back on nn.DataParallel.
    return args


def _check(given: dict[str, Any]) -> None:
    for name, (value, reason) in FIXED.items():
        if given.get(name, value) != value:
            raise UserError(f"The recipes need --{name} {value}, because {reason}.")
    if given.get("metric_for_best_model", "loss") not in ("loss", "eval_loss"):
        raise UserError("--metric_for_best_model can only be eval_loss. To choose by another score, give --metric.")
    counts = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    require_at_least(1, **{name: given.get(name) for name in counts})
    require_at_least(0, learning_rate=given.get("learning_rate"))
    for name in ("num_train_epochs", "max_steps", "eval_steps", "save_steps"):
        if not 0 < given.get(name, 1) < float("inf") and (name, given[name]) != ("max_steps", -1):
            raise UserError(f"--{name} must be above 0; got {given[name]}.")
