"""`emonavi generate`: answer a prompt, or a file of them."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from hf_emonavi.cli.trying import Responder, add_decoding_arguments, add_model_arguments, show
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 64  # Their answers are printed before the next are begun.


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi generate", description="Answer a prompt, or a file of them.")
    add_model_arguments(parser)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt")
    asked.add_argument("--prompts_file", type=Path, help="a prompt on each line, or any data file; prints JSON Lines")
    parser.add_argument("--prompt_column", help="the file's column of prompts, unless it has a usual name")
    parser.add_argument("--pair", help="the second text, for a model of pairs")
    add_decoding_arguments(parser, max_new_tokens=256)
    args = parser.parse_args(argv)
    respond = Responder(args)

    from hf_emonavi.data.prompts import read_prompts
    from hf_emonavi.tasks.task import Prompt

    classifies = bool(respond.trained.task.labels)
    if args.prompts_file:
        prompts = read_prompts(args.prompts_file.expanduser(), args.prompt_column, respond.opening)
        for first in range(0, len(prompts), PROMPTS_AT_ONCE):
            part = prompts[first : first + PROMPTS_AT_ONCE]
            for prompt, answer in zip(part, respond(part), strict=True):
                row = {"prompt": prompt.text, "label" if classifies else "response": answer.text}
                row |= {} if answer.confidence is None else {"confidence": round(answer.confidence, 4)}
                print(json.dumps(row, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"), flush=True)
        return 0
    if (args.pair and not classifies) or (respond.trained.task.name == "pair_classification" and not args.pair):
        raise UserError(
            f"{args.run} is for {respond.trained.task.title}, so it {'takes no' if args.pair else 'needs'} --pair."
        )
    stream = sys.stdout.isatty() and not classifies
    (answer,) = respond([Prompt(args.prompt, respond.opening, args.pair)], stream)
    show("" if stream else answer.text, end="\n")
    if answer.confidence is not None:
        logger.info("Confidence: %.1f%%", 100 * answer.confidence)
    return 0
