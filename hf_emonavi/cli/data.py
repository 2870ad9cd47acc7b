"""`emonavi data FILE`: print the rows as training will read them, or with a model the text as it will be trained."""

import argparse
import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_emonavi import console
from hf_emonavi.cli.trying import add_reading_arguments, reading_flags
from hf_emonavi.data.labels import are_quantities, classes
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.paths import Part, find_parts
from hf_emonavi.data.reading import NOTHING_TO_TRAIN, name_of, read_rows
from hf_emonavi.data.rows import kind_of_row
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

GREEN, DIM, RESET = "\x1b[32m", "\x1b[2m", "\x1b[0m"


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="emonavi data",
        description="Print the rows as training will read them. With a model, print the exact text: on a terminal the "
        "trained tokens are green, and piped it is JSON Lines. No weights are loaded.",
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="files, patterns or folders")
    parser.add_argument("--train_file", nargs="+", action="extend", default=[], metavar="FILE", help="the same")
    parser.add_argument(
        "--model_name_or_path", help="The model whose tokenizer and template to use, or a run to read them as."
    )
    parser.add_argument("--model_revision", help="A branch, tag or commit of a Hub model.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that a model brings with it.")
    parser.add_argument("--method", choices=("lora", "full"), help="On some bases, lora (the default) adds an EOS.")
    add_reading_arguments(parser, ("dataset_name", "dataset_config", "dataset_train_split"))
    args = parser.parse_intermixed_args(argv)
    flags: dict[str, Any] = reading_flags(args) | {"train_file": args.train_file + args.files or None}
    if bool(flags["train_file"]) == bool(args.dataset_name):
        parser.error("name either files or --dataset_name")
    if args.model_name_or_path:
        with console.quiet_libraries():
            _print_sequences(flags, args)
        return 0
    if args.max_length or args.chat_template or args.last_turn_only:
        logger.warning("--max_length, --chat_template and --last_turn_only apply only with --model_name_or_path.")
    parts, held_out = find_parts(options := DataOptions(**flags), logger.warning)
    if held_out:
        logger.info("%s is held out, and not shown.", name_of(held_out))
    _print_rows(parts, options)
    return 0


def _print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"))


def _print_rows(parts: Sequence[Part], options: DataOptions) -> None:
    name, kept, left_out, counts = name_of(parts), 0, Counter[str](), Counter[str]()
    for _, row in read_rows(parts, options.columns(), options.separator, logger.warning):
        if kind_of_row(row):
            _print_json({key: value for key, value in row.items() if value and key != "classes"})
            kept += 1
            counts.update([row["label"]] if row["label"] else [])
        else:
            left_out[row.get("skipped", "the prompt, response, text or label is empty")] += 1
    if not kept:
        raise UserError(f"{name}: {NOTHING_TO_TRAIN}")
    quantities = are_quantities(counts) if options.regression is None else options.regression
    labels = [] if quantities else classes(counts, name, as_they_are=options.regression is False)
    others = "".join(f"; {count:,} more left out, as {reason}" for reason, count in left_out.items())
    with_labels = f", with {len(labels):,} labels ({listed(labels)})" if labels else ""
    logger.info("%s: %s rows%s%s.", name, f"{kept:,}", with_labels, others)


def _print_sequences(flags: dict[str, Any], args: argparse.Namespace) -> None:
    # These take seconds to import.
    from hf_emonavi.data.corpus import read_sources
    from hf_emonavi.data.tokens import IGNORED, decoded_pieces
    from hf_emonavi.models.base import BaseModel
    from hf_emonavi.models.stopping import teach_eos
    from hf_emonavi.recipes.evaluate import read_as_trained
    from hf_emonavi.runs.records import last_stage, record_of
    from hf_emonavi.runs.trained import open_trained
    from hf_emonavi.tasks.registry import choose

    name = Path(args.model_name_or_path).expanduser()
    if (record := record_of(last_stage(name))).task:
        trained = open_trained(name, trust_remote_code=args.trust_remote_code)
        base, (rows, task, encoder) = trained.base, read_as_trained(trained, flags)
    else:
        rows, _ = read_sources(options := DataOptions(**flags))
        base = BaseModel(args.model_name_or_path, args.model_revision, trust_remote_code=args.trust_remote_code)
        task = choose(rows, base.config, options).for_rows(rows, base.config, options, ())
        encoder = task.encoder(base.config, base.tokenizer, options, rows, False)
    examples = task.examples(rows, encoder)
    if (args.method or record.identity.recipe) != "full":
        examples = teach_eos(examples, base, task, encoder, rows.kind() == "chat")
    tokens, number = Counter[bool](), 0
    for example in examples:
        for ids, labels, notes in task.shown(example):
            tokens.update(label != IGNORED for label in labels)
            pieces = [{"text": text, "trained": on} for text, on in decoded_pieces(base.tokenizer, ids, labels)]
            shown, number = {"pieces": pieces, **notes}, number + 1
            if sys.stdout.isatty():
                print(f"{DIM}--- {number}: {len(ids):,} tokens{RESET}\n{_coloured(shown)}")
            else:
                _print_json(shown)
    share = "" if task.labels else f", of which {tokens[True]:,} are trained"
    logger.info("%s tokens%s.", f"{tokens.total():,}", share)


def _coloured(shown: dict[str, Any]) -> str:
    """Control characters in the data are spelt out, so that they cannot steer the terminal."""
    pieces = [(piece["text"], piece["trained"]) for piece in shown["pieces"]]
    for name in shown.keys() - {"pieces"}:
        pieces += [(f"\n{name}: ", False), (shown[name], True)]
    safe = [(console.harmless(text), on) for text, on in pieces]
    return "".join(f"{GREEN}{text}{RESET}" if on else text for text, on in safe)
