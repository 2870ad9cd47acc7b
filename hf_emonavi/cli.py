"""The `emonavi` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from hf_emonavi.data.errors import UserError

COMMANDS = {
    "lora": "fine-tune a causal language model with a LoRA adapter",
    "full": "fine-tune all of its weights",
    "generate": "try the result of a run",
}


class _StandardError(logging.Handler):
    """Writes above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # type: ignore[import-untyped]

        tqdm.write(self.format(record), file=sys.stderr)


def _show_log() -> None:
    for name in ("hf_emonavi.data", "hf_emonavi.recipes"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_StandardError()], False
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _dispatch(command: str, argv: Sequence[str]) -> int:
    # Imported here, so that a command loads only the libraries it needs.
    if command == "generate":
        from hf_emonavi.recipes import generate

        return generate.main(argv)
    from hf_emonavi.recipes.run import run

    return run(command, argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="emonavi", description="Fine-tune without choosing a learning rate.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, job in COMMANDS.items():
        commands.add_parser(name, help=job)
    command = parser.parse_args(argv[:1]).command
    _show_log()
    try:
        return _dispatch(command, argv[1:])
    except (UserError, OSError) as error:
        print(f"emonavi {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
