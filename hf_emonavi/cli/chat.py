"""`emonavi chat`: a streamed conversation."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Sequence

from hf_emonavi.cli.trying import Responder, add_decoding_arguments, add_model_arguments
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi chat", description="Talk with a run or a model.")
    add_model_arguments(parser)
    add_decoding_arguments(parser, max_new_tokens=1024)
    args = parser.parse_args(argv)
    respond = Responder(args)
    if not respond.chats:
        raise UserError(f"{args.run} is not a chat model. Try it with `emonavi generate`.")
    from hf_emonavi.tasks.task import Prompt

    respond.load()
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and a history.
        logger.info("/reset starts afresh, /exit or Ctrl-D leaves, and Ctrl-C stops an answer.")
    history = list(respond.opening)
    while True:
        try:
            text = input("\n> " if typed else "").strip()
        except EOFError:
            return 0
        if text in ("/exit", "/quit"):
            return 0
        if text == "/reset":
            history = list(respond.opening)
        elif text:
            try:
                (answer,) = respond([Prompt(text, history)], stream=True)
                history += [{"role": "user", "content": text}, {"role": "assistant", "content": answer.text}]
                print()
            except UserError as error:
                logger.warning("%s /reset starts afresh.", error)
            except KeyboardInterrupt:
                if not typed:
                    raise
                logger.info("\nStopped, and left out of the conversation.")
