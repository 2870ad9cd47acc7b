"""The `emonavi` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from hf_emonavi import console
from hf_emonavi.errors import UserError

# Each command's module, which is imported only when it runs, and its job.
COMMANDS = {
    "lora": ("train", "fine-tune a model with a LoRA adapter"),
    "full": ("train", "fine-tune all of its weights"),
    "layered": ("train", "fine-tune in stages, each on the result of the last"),
    "finish": ("finish", "make an unfinished run's best weights its result"),
    "data": ("data", "print a file's rows as training will read them"),
    "eval": ("eval", "score a run or a model on held-out rows, beside what it began from"),
    "chat": ("chat", "talk with a run or a model"),
    "generate": ("generate", "answer a prompt, or a file of them"),
    "merge": ("merge", "fold an adapter into a whole model to serve, or combine runs"),
    "export": ("export", "write a GGUF file and a Modelfile, for llama.cpp and Ollama"),
    "report": ("report", "plot one run, or compare several"),
    "probe": ("probe", "check a short LoRA run for stability, and which way its rate should go"),
    "run": ("run", "run an unchanged training script with optim=emonavi registered"),
}


def _dispatch(command: str, argv: Sequence[str]) -> int:
    module = importlib.import_module(f"hf_emonavi.cli.{COMMANDS[command][0]}")
    return int(module.run(command, argv) if command in ("lora", "full", "layered") else module.main(argv))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="emonavi", description="Fine-tune without choosing a learning rate.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, job) in COMMANDS.items():
        commands.add_parser(name, help=job)
    command = parser.parse_args(argv[:1]).command
    try:
        with console.showing_log():
            return _dispatch(command, argv[1:])
    except BrokenPipeError:  # As in `emonavi data FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        print(f"emonavi {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
