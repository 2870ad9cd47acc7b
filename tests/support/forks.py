"""Run `emonavi` in real processes, which `tests/launch.py` forks from a server that has done the slow imports."""

import os
import signal
import sys
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
from transformers import DefaultFlowCallback

from hf_emonavi import cli
from hf_emonavi.cli.train import LEARNT_NOTHING
from tests import launch


def command(argv, prepare=None, *arguments):
    """In a forked process: call `prepare(*arguments)`, then run the command, with a log beside its --output_dir."""
    folder = Path(argv[argv.index("--output_dir") + 1])
    datasets.config.HF_DATASETS_CACHE = folder.parent / "cache"
    with folder.with_suffix(f".log{os.environ.get('RANK', '')}").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    if prepare:
        prepare(*arguments)
    return cli.main(argv)


def run(argv, prepare=None, *arguments):
    """The exit status of the command in one process, which is negative if a signal ended it."""
    with launch.started("single", command, argv, prepare, *arguments) as ((process,), finish):
        (status,) = finish()
        return process.exitcode or status


def signal_during(step, number, patch=setattr):
    """Send this process a real signal in the middle of a step."""

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == step - 1:
            os.kill(os.getpid(), number)

    patch(DefaultFlowCallback, "on_step_begin", on_step_begin)


def kill_before(event, ending):
    """SIGKILL this process just before it opens, renames or deletes a file whose path has this ending."""

    def hook(name, arguments):
        if name == event and str(arguments[0]).endswith(ending):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def on_each_rank(argv, signal_at=None):
    """The command's exit status, and the engine that really trained. Only the last rank gets the signal."""
    from hf_emonavi.training import chunks
    from hf_emonavi.training.trainer import RecipeTrainer

    chunks.MOST_LOGITS.update(cpu=2000, cuda=2000)  # as a real model's logits would be split
    engines, stock = [], RecipeTrainer.training_step

    def training_step(self, *args, **kwargs):
        engines.append(launch.engine_of(self))
        return stock(self, *args, **kwargs)

    RecipeTrainer.training_step = training_step
    if signal_at and os.environ["RANK"] == str(launch.WORLD - 1):
        signal_during(signal_at, signal.SIGTERM)
    status = command(argv)
    if dist.is_initialized():
        dist.barrier()
    return 0 if status == LEARNT_NOTHING else status, set(engines)


def on_engine(recipes, engine, recipe, out, signal_at=None, launcher=(), **flags):
    argv = recipes.command(recipe, out, **{"use_cpu": None, "per_device_train_batch_size": 4, **flags})
    results = launch.launch(engine, on_each_rank, argv, signal_at, flags=launcher)
    expected = (128 + signal.SIGTERM if signal_at else 0, {(engine, launch.WORLD)})
    assert results == [expected] * launch.WORLD, (recipes.root / f"{out}.log0").read_text()
    return recipes.root / out
