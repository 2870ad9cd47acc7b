"""Run a function in new processes under one of the engines, set up by the shipped accelerate files.

The processes use NCCL if each can have a GPU, and gloo on the CPU otherwise. They are forked from a server that has
done the slow imports and nothing else.
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hf_emonavi.optim.sharding.dtensor import whole

CONFIGS = Path(__file__).parents[1] / "hf_emonavi" / "launch_files"
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
_ZERO = pytest.mark.skipif(not HAS_DEEPSPEED, reason="the deepspeed extra is not installed")
SHARDED = ["fsdp2", *(pytest.param(name, marks=_ZERO) for name in ("zero1", "zero2", "zero3"))]
ENGINES = ["ddp", *SHARDED]

# One GPU can run each engine on NCCL with a single process, where there is nothing to compare between ranks.
WORLD = int(os.environ.get("EMONAVI_TEST_PROCESSES", "2"))
ON_GPU = torch.cuda.device_count() >= WORLD
if not ON_GPU:
    os.environ["DS_ACCELERATOR"] = "cpu"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.tiny", "tests.launch", "peft", "datasets", *["deepspeed"] * HAS_DEEPSPEED])


def launcher_arguments(name, *flags) -> argparse.Namespace:
    """What `accelerate launch` makes of a shipped file."""
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    args = launch_command_parser().parse_args(["--config_file", str(CONFIGS / f"{name}.yaml"), *flags, "script.py"])
    return _validate_launch_command(args)[0]


@functools.cache
def _environment(engine, flags):
    from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

    if engine == "single":
        return {}
    stage = ("--zero_stage", "1") if engine == "zero1" else ()
    with mock.patch.dict(os.environ):
        args = launcher_arguments("zero2" if stage else engine, *stage, "--main_process_port", str(free_port()), *flags)
        if not engine.startswith("zero"):
            return prepare_multi_gpu_env(args)
        args.deepspeed_fields_from_accelerate_config = ""
        return prepare_deepspeed_cmd_env(args)[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _pretend_cpus_are_accelerators(engine):
    """Accelerate offers FSDP and DeepSpeed only on accelerators, though both run on gloo."""
    from accelerate import DistributedType, PartialState

    kind = DistributedType.MULTI_GPU if engine == "fsdp2" else DistributedType.MULTI_CPU
    PartialState._prepare_backend = lambda self, *args, **kwargs: ("gloo", kind)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda self: dist.barrier()
    if engine.startswith("zero"):  # or DeepSpeed compiles collectives of its own, for a minute
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
        mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", return_value=True).start()


def _main(engine, environment, result, function, args, kwargs):
    os.environ.update(environment)
    if not ON_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if engine != "single":
            _pretend_cpus_are_accelerators(engine)
    try:
        outcome = function(*args, **kwargs)
    except BaseException as error:
        traceback.print_exc()
        outcome = Failed(f"{type(error).__name__}: {error}")
    Path(result).write_bytes(pickle.dumps(outcome))
    os._exit(0)


class Failed(Exception):
    """A rank raised an exception, or died."""


@contextlib.contextmanager
def started(engine, function, *args, world=None, flags=(), **kwargs):
    """Yields the processes, and a function that waits for them and gives each rank's result or Failed."""
    world = 1 if engine == "single" else world or WORLD
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
    with tempfile.TemporaryDirectory() as folder:
        results, processes = [Path(folder, str(rank)) for rank in range(world)], []
        for rank, result in enumerate(results):
            ranks = {**shared, "LOCAL_WORLD_SIZE": str(world), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            environment = {} if engine == "single" else {**_environment(engine, tuple(flags)), **ranks}
            processes.append(_context.Process(target=_main, args=(engine, environment, result, function, args, kwargs)))
            processes[-1].start()

        def finish(timeout=300):
            deadline = time.monotonic() + timeout
            while (alive := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
                wait(alive, deadline - time.monotonic())
            return [pickle.loads(path.read_bytes()) if path.exists() else Failed("no result") for path in results]

        try:
            yield processes, finish
        finally:
            for process in processes:
                process.kill()
                process.join()


def launch(engine, function, *args, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`. `engine` is "single" or one of ENGINES."""
    with started(engine, function, *args, **kwargs) as (_, finish):
        results = finish()
    for result in results:
        if isinstance(result, Failed):
            raise result
    return results


def agreed(results):
    """The result that every rank gave."""
    assert all(result == results[0] for result in results), "the ranks ended unequal"
    return results[0]


def world_size():
    return int(os.environ.get("WORLD_SIZE", "1"))


def whole_weights(trainer):
    """The trained weights as this rank sees them. Every rank must ask."""
    params = [param for param in trainer.model.parameters() if param.requires_grad]
    gathered = contextlib.nullcontext()
    if engine_of(trainer)[0] == "zero3":
        gathered = importlib.import_module("deepspeed").zero.GatheredParameters(params)
    with gathered:
        return torch.cat([whole(param.detach()).flatten().cpu() for param in params]).tolist()


def engine_of(trainer):
    """The engine that really trained, and on how many processes. Several settings start a lone one in silence."""
    if not dist.is_initialized():
        return "single", 1
    assert ("nccl" if ON_GPU else "gloo") in dist.get_backend()
    assert trainer.accelerator.num_processes == dist.get_world_size()
    model = trainer.model_wrapped
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return "ddp", dist.get_world_size()
    if isinstance(model, dist.fsdp.FSDPModule):
        return "fsdp2", dist.get_world_size()
    return f"zero{model.zero_optimization_stage()}", dist.get_world_size()
