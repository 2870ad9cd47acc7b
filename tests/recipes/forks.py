"""Run `emonavi` in real processes, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch

from hf_emonavi import cli

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["hf_emonavi.recipes.run", "transformers.models.llama.modeling_llama", __name__])


def start(argv, prepare=None, *arguments):
    """Start the command after `prepare(*arguments)`. Its output goes to a .log file beside its --output_dir."""
    process = CONTEXT.Process(target=_main, args=([str(word) for word in argv], prepare, arguments))
    process.start()
    return process


def run(argv, prepare=None, *arguments):
    """The command's exit status, which is negative if a signal ended it."""
    process = start(argv, prepare, *arguments)
    process.join(300)
    process.kill()
    return process.exitcode


def _main(argv, prepare, arguments):
    import datasets

    folder = Path(argv[argv.index("--output_dir") + 1])
    datasets.config.HF_DATASETS_CACHE = folder.parent / "cache"
    with folder.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    if prepare:
        prepare(*arguments)
    sys.exit(cli.main(argv))
