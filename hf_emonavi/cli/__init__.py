"""The `emonavi` command."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from hf_emonavi.errors import UserError

# Each command's module, which is imported only when it runs, and its job.
COMMANDS = {
    "lora": ("train", "fine-tune a model with a LoRA adapter"),
    "full": ("train", "fine-tune all of its weights"),
    "layered": ("layered", "fine-tune in stages, each on the result of the last"),
    "data": ("data", "print a file's rows as training will read them"),
    "merge": ("merge", "combine independent runs"),
    "generate": ("generate", "try the result of a run"),
    "report": ("report", "plot one run, or compare several"),
    "probe": ("probe", "check a short LoRA run for stability, and which way its rate should go"),
    "run": ("run", "run an unchanged training script with optim=emonavi registered"),
}


class _StandardError(logging.Handler):
    """Writes above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # type: ignore[import-untyped]

        tqdm.write(self.format(record), file=sys.stderr)


def _show_log() -> None:
    for package in ("data", "tasks", "models", "runs", "recipes", "cli"):
        logger = logging.getLogger(f"hf_emonavi.{package}")
        logger.handlers, logger.propagate = [_StandardError()], False
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _dispatch(command: str, argv: Sequence[str]) -> int:
    module = importlib.import_module(f"hf_emonavi.cli.{COMMANDS[command][0]}")
    return int(module.run(command, argv) if command in ("lora", "full") else module.main(argv))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="emonavi", description="Fine-tune without choosing a learning rate.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, job) in COMMANDS.items():
        commands.add_parser(name, help=job)
    command = parser.parse_args(argv[:1]).command
    _show_log()
    try:
        return _dispatch(command, argv[1:])
    except BrokenPipeError:  # As in `emonavi data FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        print(f"emonavi {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
