"""Start a recipe on several processes through Accelerate, with no launcher or YAML of the user's."""

import importlib.util
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import patch_environment
from accelerate.utils.other import get_free_port
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from hf_emonavi.engines import fit
from hf_emonavi.errors import UserError, require_at_least
from hf_emonavi.models import adapters
from hf_emonavi.models.base import BaseModel, locate
from hf_emonavi.tasks.registry import TASKS
from hf_emonavi.training.options import LoraOptions, Options, split

logger = logging.getLogger(__name__)

LAUNCH_FILES = Path(__file__).parents[1] / "launch_files"
_LAUNCHER_VARIABLES = ("WORLD_SIZE", "LOCAL_RANK", "ACCELERATE_DYNAMO_BACKEND")


def launch(recipe: str, argv: Sequence[str], values: dict[str, Any]) -> int | None:
    """The exit status of `emonavi RECIPE ARGV` on several processes, or None if this one is to do the work."""
    if any(name in os.environ for name in _LAUNCHER_VARIABLES):
        asked, started = values.get("num_processes"), int(os.environ.get("WORLD_SIZE", 1))
        if (asked not in (None, started) or values.get("engine")) and "EMONAVI_LAUNCHED" not in os.environ:
            raise UserError("Under a launcher, give it the number of processes and the engine, not the recipe.")
        return None
    if (flags := launcher_flags(recipe, values)) is None:
        return None
    arguments = launch_command_parser().parse_args([*flags, "-m", "hf_emonavi", recipe, *argv])
    try:
        with patch_environment(emonavi_launched=1):
            launch_command(arguments)
    except ChildFailedError as failure:  # The process has said why.
        code = failure.get_first_failure()[1].exitcode
        return int(code if code > 0 else 128 - code)
    except SignalException as stop:
        return 128 + int(stop.sigval)
    return 0


def launcher_flags(recipe: str, values: dict[str, Any]) -> list[str] | None:
    """The flags of `accelerate launch` for this machine, unless one plain process is wanted."""
    gpus = 0 if values.get("use_cpu") else torch.cuda.device_count()
    require_at_least(1, num_processes=values.get("num_processes"))
    processes, engine = values.get("num_processes") or max(1, gpus), values.get("engine")
    if processes == 1 and engine in (None, "ddp"):
        return None
    options, given = split(recipe, values)
    if engine and (given.get("fsdp") or given.get("deepspeed")):
        raise UserError("Choose the engine with either --engine, or --fsdp or --deepspeed.")
    if gpus and processes > gpus:
        raise UserError(f"--num_processes {processes} needs as many GPUs, and {gpus} can be seen.")
    if not gpus and engine not in (None, "ddp"):
        raise UserError(f"--engine {engine} needs GPUs. On a CPU, several processes train with ddp.")
    if engine and engine.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        raise UserError(f"--engine {engine} needs DeepSpeed: install hf-emonavi with its deepspeed extra.")
    own = given.get("fsdp") or given.get("deepspeed")  # Trainer sets these up itself, in a plain launch.
    engine, reason = (engine or "ddp", "") if engine or own or not gpus else _choose_engine(options)
    name = "the engine that you set" if own else engine
    logger.info("Training on %d %s with %s%s.", processes, "GPUs" if gpus else "CPU processes", name, reason)
    flags = ["--config_file", str(LAUNCH_FILES / f"{'zero2' if engine == 'zero1' else engine}.yaml")]
    flags += ["--num_processes", str(processes), "--main_process_port", str(get_free_port())]
    if engine == "zero1":
        flags += ["--zero_stage", "1"]
    if engine == "fsdp2" and recipe == "full" and not options.adapter:
        # Each process would hold its own fp32 copy. An adapter's base stays mapped from its files, which all share.
        flags += ["--fsdp_cpu_ram_efficient_loading", "true"]
    if not gpus and "OMP_NUM_THREADS" not in os.environ:
        flags += ["--num_cpu_threads_per_process", str(max(1, torch.get_num_threads() // processes))]
    return flags


def _choose_engine(options: Options) -> tuple[str, str]:
    adapter = adapters.read_config(Path(locate(options.adapter))) if options.adapter else {}
    name = options.model_name_or_path or adapter["base_model_name_or_path"]
    base = BaseModel(name, options.model_revision, trust_remote_code=options.trust_remote_code)
    # The rows have not been read yet, but all tasks have much the same weights.
    task = next((task() for task in reversed(TASKS.values()) if task().has_model_for(base.config)), None)
    if task is None:
        return "ddp", ""
    lora = isinstance(options, LoraOptions) and getattr(options, "method", "lora") != "full"
    rank = (getattr(options, "lora_r", None) or adapter.get("r", 16)) if lora else None
    need = fit.Need(base.skeleton(task), options.dtype, "bf16", rank, lora and getattr(options, "load_in_4bit", False))
    needed = need.to_train(options.max_length or 1024)
    room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count()))
    sizes = f"about {needed / fit.GB:,.0f} GB on GPUs of {room / fit.GB:,.0f} GB"
    if needed <= fit.USABLE * room:
        return "ddp", f", as the model fits on each: {sizes}"
    return "fsdp2", f", as the whole model would need {sizes}"
