"""`emonavi generate`: answer a prompt, or a file of them."""

import argparse
import itertools
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_emonavi import console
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
    parser.add_argument("--output", type=Path, help="write the file's rows with their answers: .csv, .xlsx or .jsonl")
    parser.add_argument("--prompt_column", help="the file's column of prompts, unless it is the run's or a usual one")
    parser.add_argument("--pair", help="the second text, for a model of pairs")
    add_decoding_arguments(parser, max_new_tokens=256)
    args = parser.parse_args(argv)
    if args.output and not args.prompts_file:
        parser.error("--output needs --prompts_file")
    respond = Responder(args)
    if args.prompts_file:
        _answer_file(respond, args.prompts_file.expanduser(), args.prompt_column, args.output)
        return 0

    from hf_emonavi.tasks.task import Prompt

    classifies = bool(respond.trained.task.labels)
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


def _answer_file(respond: Responder, path: Path, column: str | None, output: Path | None) -> None:
    from hf_emonavi.data.prompts import read_prompts

    rows, prompts = zip(*read_prompts(path, column, respond.opening, respond.trained.record.settings), strict=True)
    asked = [at for at, prompt in enumerate(prompts) if prompt.text]
    if len(asked) < len(rows):
        logger.warning("%s: %d of %d rows have no prompt, and get no answer.", path, len(rows) - len(asked), len(rows))
    if output:
        output = output.expanduser()
        if output.exists() and output.samefile(path):
            raise UserError(f"--output {output} is the file of prompts. Choose another, so that it stays as it is.")
        _write_table(respond, rows, {at: prompts[at] for at in asked}, output)
        return
    for at, answer in zip(asked, _answers(respond, [prompts[at] for at in asked]), strict=True):
        row = {"prompt": prompts[at].text, "label" if respond.trained.task.labels else "response": answer.text}
        row |= {} if answer.confidence is None else {"confidence": round(answer.confidence, 4)}
        print(json.dumps(row, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"), flush=True)


def _write_table(respond: Responder, rows: Sequence[dict[str, Any]], prompts: dict[int, Any], output: Path) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    from hf_emonavi.data.writing import write_rows

    write_rows(rows, output, only_try=True)  # Before the long part.
    order = sorted(prompts, key=lambda at: len(prompts[at].text))  # So that little is padded.
    answered = _answers(respond, [prompts[at] for at in order])
    answers = dict(zip(order, tqdm(answered, "Answering", len(order), disable=not console.is_watched()), strict=True))
    columns = {
        "prediction": {at: answer.text for at, answer in answers.items()},
        "confidence": {at: round(one.confidence, 4) for at, one in answers.items() if one.confidence is not None},
    }
    taken = {name for row in rows for name in row}
    new = {_unused(name, taken): cells for name, cells in columns.items() if cells}
    write_rows([row | {name: cells.get(at) for name, cells in new.items()} for at, row in enumerate(rows)], output)
    logger.info("Wrote %d rows to %s, with %s added.", len(rows), output, " and ".join(new))


def _answers(respond: Responder, prompts: list[Any]) -> Iterator[Any]:
    for first in range(0, len(prompts), PROMPTS_AT_ONCE):
        yield from respond(prompts[first : first + PROMPTS_AT_ONCE])


def _unused(name: str, taken: set[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(one for one in names if one not in taken)
