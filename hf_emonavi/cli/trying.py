"""What `data`, `eval`, `generate` and `chat` share."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from hf_emonavi import console
from hf_emonavi.data.options import COLUMNS, READING, DataOptions
from hf_emonavi.errors import UserError, require_at_least


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_OR_MODEL", help="a run's folder or checkpoint, or any model or adapter")
    parser.add_argument("--model_name_or_path", help="where an adapter's base is, if not where the adapter says")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that a model brings with it")


def add_reading_arguments(parser: argparse.ArgumentParser, more: Sequence[str] = ()) -> None:
    """Each is None unless it is given, as a run's own way of reading rows is the default."""
    for entry in dataclasses.fields(DataOptions):
        if entry.name in (*COLUMNS, *READING, "separator", "chat_template", *more):
            switch = {"nargs": "?", "const": True, "type": _boolean}
            kind: Any = {bool: switch, bool | None: switch, int | None: {"type": int}, float | None: {"type": float}}
            parser.add_argument(f"--{entry.name}", help=entry.metadata["help"], **kind.get(entry.type, {}))


def _boolean(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("expected true or false")
    return word.lower() == "true"


def reading_flags(args: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(args).items() if value is not None}
    return {key: value for key, value in given.items() if hasattr(DataOptions, key) and key != "eval_file"}


def add_decoding_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("--system", help="default: the system prompt that all training rows had. '' gives none")
    parser.add_argument("--max_new_tokens", type=int, default=max_new_tokens, help=f"default: {max_new_tokens}")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--seed", type=int, help="for a temperature above 0")


class Responder:
    """The model that the arguments name, answering as they say."""

    def __init__(self, args: argparse.Namespace) -> None:
        require_at_least(1, max_new_tokens=args.max_new_tokens)
        require_at_least(0, temperature=args.temperature)
        from transformers import set_seed

        from hf_emonavi.runs.trained import open_trained

        self._args, self._model = args, None
        self.trained = trained = open_trained(args.run, args.model_name_or_path, args.trust_remote_code)
        trained.task.check(trained.base.config, trained.tokenizer, trained.base.name)
        self.chats = (
            trained.task.auto == "CausalLM"
            and bool(trained.tokenizer.chat_template)
            and trained.record.chat is not False
        )
        if args.system and not self.chats and trained.task.auto != "Seq2SeqLM":
            raise UserError(f"{args.run} was not trained on chats, so it takes no --system.")
        system = trained.record.system if args.system is None else args.system
        self.opening = [{"role": "system", "content": system}] if system else []
        if args.seed is not None:
            set_seed(args.seed)

    def load(self) -> Any:
        if self._model is None:
            with console.quiet_libraries():
                self._model = self.trained.load()
        return self._model

    def __call__(self, prompts: list[Any], stream: bool = False) -> list[Any]:
        from hf_emonavi.models.generation import Decoding

        args, limit = self._args, self.trained.record.settings.get("max_length")
        decoding = Decoding(self.chats, args.max_new_tokens, args.temperature, show if stream else None, limit)
        return self.trained.task.respond(self.load(), self.trained.tokenizer, prompts, decoding)


def show(text: str, end: str = "") -> None:
    print(console.harmless(text) if sys.stdout.isatty() else text, end=end, flush=True)
