"""A recipe's settings, from flags and an optional YAML file."""

import argparse
import dataclasses
import difflib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments

from hf_emonavi.data.errors import UserError

CHANGED_DEFAULTS = {"optim": "emonavi", "logging_steps": 10, "save_steps": 100, "save_total_limit": 2}
HELP = {
    "learning_rate": "Leave it out, and EmoNAVI finds the rate and uses no schedule. If you set it, it is a real rate, "
    "not a multiplier: EmoNAVI applies it times your schedule and its gain (0.05 to 1). The log shows the result as "
    "emo/step_size. Any other optimizer uses it as usual, with 5e-5 as the default.",
    "max_steps": "Train for exactly this many steps. Leave it out to stop automatically.",
    "num_train_epochs": "Train for exactly this many epochs. Leave it out to stop automatically.",
    "resume_from_checkpoint": "A checkpoint to start from. Not needed to continue a run: the same command does that.",
}


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class Options:
    """What both recipes take besides `TrainingArguments`."""

    _argument_group_name = "model and data"

    model_name_or_path: str = _option("", "A causal language model: a Hub name or a folder. Required.")
    model_revision: str | None = _option(None, "A branch, tag or commit of a Hub model.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _option(
        "auto", "The type of the model's weights. auto is float32, or bfloat16 for LoRA's frozen base under --bf16."
    )
    train_file: str | None = _option(None, "A .jsonl, .json, .csv, .tsv or .txt file.")
    eval_file: str | None = _option(None, "Held-out rows. Without any, some training rows are held out.")
    dataset_name: str | None = _option(None, "A Hub dataset, in place of --train_file.")
    dataset_config: str | None = _option(None, "The dataset's configuration.")
    dataset_train_split: str = _option("train", "The dataset's split to train on.")
    dataset_eval_split: str | None = _option(None, "Its held-out split; 'validation', if it has one.")
    prompt_column: str | None = _option(None, "The column of prompts, unless it has a usual name.")
    response_column: str | None = _option(None, "The column of responses, unless it has a usual name.")
    text_column: str | None = _option(None, "A column of plain text, all of which is learned.")
    separator: str | None = _option(None, "A table's separator, one character or 'tab', if the header hides it.")
    max_length: int | None = _option(None, "The most tokens in an example: 1024, or the model's limit if lower.")
    overwrite_output_dir: bool = _option(False, "Delete the run in --output_dir and start afresh.")

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise UserError("Name the model with --model_name_or_path.")
        if (self.train_file is None) == (self.dataset_name is None):
            raise UserError("Name the training data with either --train_file or --dataset_name.")
        if self.text_column is not None and (self.prompt_column, self.response_column) != (None, None):
            raise UserError("Give either --text_column, or --prompt_column and --response_column.")
        if self.prompt_column is not None and self.prompt_column == self.response_column:
            raise UserError(f"--prompt_column and --response_column both name {self.prompt_column!r}.")
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UserError(f"--separator must be one character or 'tab', and no quote; got {self.separator!r}.")
        require_at_least(2, max_length=self.max_length)


@dataclass
class LoraOptions(Options):
    """The LoRA recipe's further settings."""

    lora_r: int = _option(16, "The adapter's rank.")
    lora_alpha: float | None = _option(None, "The adapter's scale is alpha / r. The default is twice the rank.")
    lora_dropout: float = _option(0.0, "Dropout on the adapter's input.")
    lora_target_modules: list[str] = field(
        default_factory=lambda: ["all-linear"], metadata={"help": "The names of the layers to adapt."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, lora_r=self.lora_r)
        if self.lora_alpha is None:
            self.lora_alpha = 2.0 * self.lora_r
        if not self.lora_alpha > 0:
            raise UserError(f"--lora_alpha must be above 0; got {self.lora_alpha}.")
        if not 0 <= self.lora_dropout < 1:
            raise UserError(f"--lora_dropout must be at least 0 and below 1; got {self.lora_dropout}.")


RECIPES: dict[str, type[Options]] = {"lora": LoraOptions, "full": Options}


def require_at_least(lowest: float, **values: float | None) -> None:
    """Refuse any of the named settings that is given and too low."""
    for name, value in values.items():
        if value is not None and not value >= lowest:
            raise UserError(f"--{name} must be at least {lowest}; got {value}.")


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse(recipe: str, argv: Sequence[str]) -> tuple[Options, dict[str, Any]]:
    """The recipe's options, and those `TrainingArguments` that the user gave. Flags win over the YAML file."""
    parser = _Parser(
        (RECIPES[recipe], TrainingArguments), prog=f"emonavi {recipe}", usage="%(prog)s [flags]", allow_abbrev=False
    )
    parser.add_argument("--config", help="A YAML file of flat keys, named as the flags. Flags win over it.")
    defaults = {**CHANGED_DEFAULTS, "output_dir": default_output_dir(recipe)}
    for action in parser._actions:
        # With no defaults in the parser, its result holds exactly what was given.
        default, action.default = defaults.get(action.dest, action.default), argparse.SUPPRESS
        if action.dest in HELP:
            action.help = HELP[action.dest]
        elif action.help and default not in (None, "", argparse.SUPPRESS):
            action.help += f" (default: {default})"

    flags, unknown = parser.parse_known_args(argv)
    keys = {action.dest for action in parser._actions} - {"help"}
    if unknown:
        name = unknown[0].partition("=")[0]
        raise UserError(f"Unknown argument {name}.{_suggestion(name.lstrip('-'), keys, '--')}")
    given = vars(flags)
    if path := given.pop("config", None):
        given = {**_read_config(Path(path), parser, keys - {"config"}), **given}
        if "num_train_epochs" in flags and "max_steps" not in flags:
            given.pop("max_steps", None)  # Trainer would let the file's steps win over the flag's epochs.
    own = {entry.name for entry in dataclasses.fields(RECIPES[recipe])}
    options = RECIPES[recipe](**{key: value for key, value in given.items() if key in own})
    return options, {key: value for key, value in given.items() if key not in own}


def default_output_dir(recipe: str) -> str:
    return f"runs/{recipe}"


def _suggestion(name: str, keys: Iterable[str], prefix: str = "") -> str:
    nearest = difflib.get_close_matches(name, keys, n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def _read_config(path: Path, parser: _Parser, keys: set[str]) -> dict[str, Any]:
    """Pass the file's values through the flags' parser, as typed: YAML would read `no` as False and 007 as 7."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        values, as_typed = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected lines of the form 'key: value'.")
    given: dict[str, Any] = {}
    for key, value in values.items():
        if key not in keys:
            raise UserError(f"{path}: unknown key {key!r}.{_suggestion(str(key), keys)}")
        if value is None:
            continue
        if isinstance(value, list):
            words = [f"--{key}", *map(str, as_typed[key])]
        else:
            words = [f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else as_typed[key]}"]
        try:
            given |= vars(parser.parse_args(words))
        except UserError as error:
            raise UserError(f"{path}: key {key!r}: {error}") from None
    return given
