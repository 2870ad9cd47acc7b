"""Run `emonavi` in real processes, which `tests/launch.py` forks from a server that has done the slow imports."""

import os
from pathlib import Path

import datasets
import torch

from hf_emonavi import cli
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
