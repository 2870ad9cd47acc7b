"""The flags that name the data and say how to read it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.tables import read_separator
from hf_emonavi.errors import UserError, require_at_least

MOST_REPEATS = 100
CHAT_COLUMNS = ("prompt_column", "response_column")
COLUMNS = (*CHAT_COLUMNS, "text_column", "label_column", "pair_column")
READING = ("label_separator", "regression", "dpo_beta", "max_length", "last_turn_only", "src_lang", "tgt_lang")


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def _files(description: str) -> dict[str, str]:
    return {"help": description, "action": "extend", "metavar": "FILE"}


@dataclass(frozen=True)
class DataOptions:
    train_file: list[str] | None = field(
        default=None, metadata=_files("Files, patterns or folders: JSON, tables, workbooks, texts or datasets.")
    )
    train_weights: list[float] | None = field(
        default=None, metadata={"help": "For each of --train_file, how often its rows are used in an epoch: 2, 0.5."}
    )
    eval_file: list[str] | None = field(
        default=None, metadata=_files("Held-out rows. Without any, some training rows are held out.")
    )
    dataset_name: str | None = option(None, "A Hub dataset, in place of --train_file.")
    dataset_config: str | None = option(None, "The dataset's configuration.")
    dataset_train_split: str = option("train", "The dataset's split to train on.")
    dataset_eval_split: str | None = option(None, "Its held-out split; 'validation', if it has one.")
    prompt_column: str | None = option(None, "The column of prompts, unless it has a usual name.")
    response_column: str | None = option(None, "The column of responses, unless it has a usual name.")
    text_column: str | None = option(None, "A column of text: all of it is learned, unless there is a label.")
    label_column: str | None = option(None, "The column of class names, to train a classifier.")
    pair_column: str | None = option(None, "The column of second texts, to classify pairs, unless it has a usual name.")
    label_separator: str | None = option(None, "What parts several labels in one cell, such as '|'.")
    regression: bool | None = option(None, "Whether the labels are quantities. (default: if they are many numbers)")
    dpo_beta: float | None = option(
        None, "For chosen and rejected replies: higher stays nearer the start. (default: 0.1)"
    )
    shard: str | None = option(None, "'I/N' trains on the I-th of N parts of the data, from 1, for a later merge.")
    separator: str | None = option(None, "A table's separator, one character or 'tab', if the header hides it.")
    max_length: int | None = option(
        None, "The most tokens in an example: 8192 in a chat, else 1024, or the model's limit."
    )
    chat_template: str | None = option(None, "In place of the model's: a Jinja file, or a model that has a template.")
    last_turn_only: bool = option(False, "Train only the replies to each chat's last user message.")
    src_lang: str | None = option(None, "The prompts' language, for a tokenizer that marks it: fra_Latn, fr_XX.")
    tgt_lang: str | None = option(None, "The responses' language, for such a tokenizer.")

    def __post_init__(self) -> None:
        if (self.train_file is None) == (self.dataset_name is None):
            raise UserError("Name the training data with either --train_file or --dataset_name.")
        if self.train_weights is not None:
            if len(self.train_weights) != (count := len(self.train_file or [])):
                raise UserError(f"--train_weights needs one number for each name after --train_file, so {count}.")
            if not all(0 < weight <= MOST_REPEATS for weight in self.train_weights):
                raise UserError(f"Each of --train_weights must be above 0 and at most {MOST_REPEATS}.")
        object.__setattr__(self, "separator", read_separator(self.separator))
        if self.dpo_beta is not None and not 0 < self.dpo_beta < float("inf"):
            raise UserError(f"--dpo_beta must be above 0; got {self.dpo_beta}.")
        require_at_least(2, max_length=self.max_length)

    def columns(self) -> Columns:
        return Columns(*(getattr(self, key) for key in (*COLUMNS, "label_separator")))

    def shard_of(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard or "1/1")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UserError(f"--shard must be I/N with I from 1 to N, such as 1/2; got {self.shard!r}.")
        return int(match[1]), int(match[2])


def remembered(recorded: dict[str, Any], given: dict[str, Any], also: Sequence[str] = ()) -> dict[str, Any]:
    """`given`, on top of the way in which a run read its rows. A given column outdoes any that conflict."""
    kept = {key: value for key, value in recorded.items() if key in (*COLUMNS, *READING, *also)}
    named = {key: value for key, value in given.items() if key in COLUMNS}
    for key in COLUMNS if named else ():
        if kept.get(key) in named.values() or (key in CHAT_COLUMNS) != (next(iter(named)) in CHAT_COLUMNS):
            kept.pop(key, None)
    return kept | given
