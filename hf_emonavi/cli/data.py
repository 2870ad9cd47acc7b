"""`emonavi data FILE`: print the rows as training will read them, or with a model the text as it will be trained."""

import argparse
import dataclasses
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from hf_emonavi import console
from hf_emonavi.data.labels import are_quantities, classes
from hf_emonavi.data.layouts import listed
from hf_emonavi.data.options import DataOptions
from hf_emonavi.data.paths import Part, find_parts
from hf_emonavi.data.reading import NOTHING_TO_TRAIN, name_of, read_rows
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)

GREEN, DIM, RESET = "\x1b[32m", "\x1b[2m", "\x1b[0m"
NOT_SHOWN = ("train_file", "train_weights", "eval_file", "dataset_eval_split", "shard", "dpo_beta")
OF_THE_MODEL = ("model_name_or_path", "model_revision", "trust_remote_code", "method")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="emonavi data",
        description="Print the rows as training will read them. With a model, print the exact text: on a terminal the "
        "trained tokens are green, and piped it is JSON Lines. No weights are loaded.",
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="files, patterns or folders")
    parser.add_argument("--train_file", nargs="+", action="extend", default=[], metavar="FILE", help="the same")
    parser.add_argument("--model_name_or_path", help="The model whose tokenizer and chat template to use.")
    parser.add_argument("--model_revision", help="A branch, tag or commit of a Hub model.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that a model brings with it.")
    parser.add_argument(
        "--method", choices=("lora", "full"), default="lora", help="On some bases, lora (the default) adds an EOS."
    )
    for entry in dataclasses.fields(DataOptions):
        if entry.name not in NOT_SHOWN:
            kind: Any = {"nargs": "?", "const": True, "type": _boolean} if entry.type is bool else {}
            kind |= {"type": int} if entry.type == int | None else {}
            parser.add_argument(f"--{entry.name}", default=entry.default, help=entry.metadata["help"], **kind)
    values = vars(parser.parse_intermixed_args(argv))
    model = argparse.Namespace(**{key: values.pop(key) for key in OF_THE_MODEL})
    values["train_file"] += values.pop("files")
    if bool(values["train_file"]) == bool(values["dataset_name"]):
        parser.error("name either files or --dataset_name")
    options = DataOptions(**values)
    parts, held_out = find_parts(options, logger.warning)
    if held_out:
        logger.info("%s is held out, and not shown.", name_of(held_out))
    if model.model_name_or_path:
        with console.quiet_libraries():
            _print_sequences(parts, options, model)
    else:
        if options.max_length or options.chat_template or options.last_turn_only:
            logger.warning("--max_length, --chat_template and --last_turn_only apply only with --model_name_or_path.")
        _print_rows(parts, options)
    return 0


def _boolean(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("expected true or false")
    return word.lower() == "true"


def _print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"))


def _print_rows(parts: Sequence[Part], options: DataOptions) -> None:
    name, kept, empty, counts = name_of(parts), 0, 0, Counter[str]()
    for _, row in read_rows(parts, options.columns(), options.separator, logger.warning):
        if filled := {key: value for key, value in row.items() if value}:
            _print_json(filled)
            kept += 1
            counts.update([row["label"]] if row["label"] else [])
        else:
            empty += 1
    if not kept:
        raise UserError(f"{name}: {NOTHING_TO_TRAIN}")
    labels = [] if options.regression or are_quantities(counts) else classes(counts, name)
    left_out = f"; {empty:,} more left out, as the prompt, response, text or label is empty" if empty else ""
    with_labels = f", with {len(labels):,} labels ({listed(labels)})" if labels else ""
    logger.info("%s: %s rows%s%s.", name, f"{kept:,}", with_labels, left_out)


def _print_sequences(parts: Sequence[Part], options: DataOptions, model: argparse.Namespace) -> None:
    # These take seconds to import.
    from hf_emonavi.data.sources import load_source
    from hf_emonavi.data.tokens import IGNORED
    from hf_emonavi.models import stopping
    from hf_emonavi.models.base import LONGEST_CHAT, BaseModel
    from hf_emonavi.tasks.registry import choose

    source = load_source(parts, options.columns(), options.separator)
    base = BaseModel(model.model_name_or_path, model.model_revision, None, options.max_length, model.trust_remote_code)
    if source.kind() == "chat" and not base.config.is_encoder_decoder:
        base.default_length = LONGEST_CHAT
    task = choose(source, base.config, options).for_rows(source, base.config, ())
    examples = task.examples(source, base.tokenizer, base.max_length(), options)
    if model.method == "lora" and task.plain_loss:
        stops = task.stop_ids(base.tokenizer, source.kind() == "chat")
        if (eos := stopping.missing_eos(base.generation_config(), stops)) is not None:
            logger.info("The base stops only at %s, so LoRA ends each example with it.", base.tokenizer.decode([eos]))
            examples = stopping.with_eos(examples, stops, eos, base.max_length())
    tokens, number = Counter[bool](), 0
    for example in examples:
        for ids, labels, notes in task.sequences(example):
            trained, number = [label != IGNORED for label in labels], number + 1
            tokens.update(trained)
            shown: dict[str, Any] = {"pieces": list(_pieces(base.tokenizer, ids, trained)), **notes}
            if sys.stdout.isatty():
                print(f"{DIM}--- {number}: {len(ids):,} tokens{RESET}\n{_coloured(shown)}")
            else:
                _print_json(shown)
    share = "" if task.labels else f", of which {tokens[True]:,} are trained"
    logger.info("%s tokens%s.", f"{tokens.total():,}", share)


def _pieces(tokenizer: Any, ids: list[int], trained: list[bool]) -> Iterator[dict[str, Any]]:
    """Each piece is decoded with all before it, as some tokenizers drop a space at the start of a text."""
    end = shown = 0
    for learned, stretch in itertools.groupby(trained):
        end += len(list(stretch))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        yield {"text": text[shown:], "trained": learned}
        shown = len(text)


def _coloured(shown: dict[str, Any]) -> str:
    """Control characters in the data are spelt out, so that they cannot steer the terminal."""
    pieces = [(piece["text"], piece["trained"]) for piece in shown["pieces"]]
    for name in shown.keys() - {"pieces"}:
        pieces += [(f"\n{name}: ", False), (shown[name], True)]
    safe = [(console.harmless(text), on) for text, on in pieces]
    return "".join(f"{GREEN}{text}{RESET}" if on else text for text, on in safe)
