"""`emonavi data FILE`: print the rows as training will read them. It loads no model."""

import argparse
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_emonavi.data.files import Record, read_records, read_separator
from hf_emonavi.data.layouts import Columns, listed
from hf_emonavi.data.rows import to_rows
from hf_emonavi.errors import UserError

logger = logging.getLogger(__name__)


def _records(args: argparse.Namespace, columns: Columns) -> Iterator[Record]:
    path = Path(args.file or args.dataset_name).expanduser()
    if args.file and not path.is_dir():
        return read_records(path, columns.accepts, read_separator(args.separator))
    from hf_emonavi.data import arrow

    name = str(path) if args.file else args.dataset_name
    splits = arrow.load_splits(name, args.dataset_config)
    return arrow.split_records(arrow.choose_split(splits, args.dataset_train_split, name), name)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="emonavi data", description="Print a file's rows as training will read them.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", help="a data file, or a dataset's folder")
    source.add_argument("--dataset_name", help="a Hub dataset")
    parser.add_argument("--dataset_config")
    parser.add_argument("--dataset_train_split", default="train")
    for part in ("prompt", "response", "text", "label"):
        parser.add_argument(f"--{part}_column")
    parser.add_argument("--separator", help="one character, or 'tab'")
    parser.add_argument("--max_length", type=int, help="accepted, but not applied: that needs a model's tokenizer")
    args = parser.parse_args(argv)

    columns = Columns(args.prompt_column, args.response_column, args.text_column, args.label_column)
    name = args.file or args.dataset_name
    kept, empty, labels = 0, 0, Counter[str]()
    readable = (sys.stdout.encoding or "").lower() == "utf-8"
    for row in to_rows(_records(args, columns), columns, name):
        if filled := {key: value for key, value in row.items() if value}:
            print(json.dumps(filled, ensure_ascii=not readable))
            kept += 1
            labels.update([row["label"]] if row["label"] else [])
        else:
            empty += 1
    if not kept:
        raise UserError(f"{name}: nothing to train on, as every row has an empty prompt, response, text or label.")
    left_out = f"; {empty:,} more left out, as the prompt, response, text or label is empty" if empty else ""
    classes = f", with {len(labels):,} labels ({listed(sorted(labels))})" if labels else ""
    logger.info("%s: %s rows%s%s.", name, f"{kept:,}", classes, left_out)
    return 0
