"""A recipe's settings, from flags and an optional YAML file."""

import argparse
import dataclasses
import difflib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_emonavi.data.options import DataOptions, option
from hf_emonavi.engines.hardware import HardwareOptions
from hf_emonavi.errors import UserError, require_at_least

CHANGED_DEFAULTS = {"optim": "emonavi", "logging_steps": 10, "save_steps": 100, "save_total_limit": 2}
LORA_DEFAULTS: dict[str, Any] = {
    "lora_r": 16,
    "lora_alpha": 32.0,
    "lora_dropout": 0.0,
    "lora_target_modules": ["all-linear"],
    "modules_to_save": [],
    "use_dora": False,
    "use_rslora": False,
}
OTHER_TOOLS = "For a config of TRL, Axolotl or LLaMA-Factory, docs/guides/switching.md gives our names for its keys."
HELP = {
    "learning_rate": "Leave it out, and EmoNAVI finds the rate and uses no schedule. If you set it, it is a real rate, "
    "not a multiplier: EmoNAVI applies it times your schedule and its gain (0.05 to 1). The log shows the result as "
    "emo/step_size. Any other optimizer uses it as usual, with 5e-5 as the default.",
    "max_steps": "Train for exactly this many steps. Leave it out to stop automatically.",
    "num_train_epochs": "Train for exactly this many epochs. Leave it out to stop automatically.",
    "resume_from_checkpoint": "A checkpoint to start from. Not needed to continue a run: the same command does that.",
}


@dataclass(frozen=True)
class Options(HardwareOptions, DataOptions):
    """What all recipes take besides `TrainingArguments`."""

    _argument_group_name = "model and data"

    model_name_or_path: str = option("", "The model: a Hub name or a folder. Required, unless --adapter names it.")
    model_revision: str | None = option(None, "A branch, tag or commit of a Hub model.")
    adapter: str | None = option(None, "The folder of a LoRA adapter to go on from. `full` folds it into the model.")
    blocks: str = option("all", "The blocks to train: 'all', 'top N', or a range from 0 such as '2-5'.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The type of the model's weights. auto is float32, or for LoRA's frozen base the type computed in."
    )
    time_limit: str | None = option(
        None, "Such as 90s, 30m or 2h: save the best so far then. The same command goes on."
    )
    metric: str | None = option(None, "How to judge each held-out answer: exact, number, json, wer or FILE.py:NAME.")
    eval_answers: int = option(32, "The most answers to generate, to compare tool calls and to be read. 0 gives none.")
    trust_remote_code: bool = option(False, "Run the code that a model brings with it.")
    overwrite_output_dir: bool = option(False, "Delete the run in --output_dir and start afresh.")

    def __post_init__(self) -> None:
        if not self.model_name_or_path and not self.adapter:
            raise UserError("Name the model with --model_name_or_path.")
        super().__post_init__()
        require_at_least(1, tokens_per_pass=self.tokens_per_pass)
        require_at_least(0, eval_answers=self.eval_answers)
        self.seconds()

    def seconds(self) -> float | None:
        if self.time_limit is None:
            return None
        if not re.fullmatch(r"(\d+(\.\d+)? ?[smhd] ?)+", self.time_limit):
            raise UserError(f"--time_limit needs a unit, as in 90s, 30m or 1h30m; got {self.time_limit!r}.")
        units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        return sum(float(count) * units[unit] for count, unit in re.findall(r"([\d.]+) ?(\w)", self.time_limit))


@dataclass(frozen=True)
class LoraOptions(Options):
    """The LoRA recipe's further settings. Those left out are --adapter's, or else the defaults."""

    lora_r: int | None = option(None, "The adapter's rank. (default: 16)")
    lora_alpha: float | None = option(None, "The adapter's scale is alpha / r. (default: twice the rank)")
    lora_dropout: float | None = option(None, "Dropout on the adapter's input. (default: 0)")
    lora_target_modules: list[str] | None = field(
        default=None, metadata={"help": "The names of the layers to adapt. (default: all-linear)"}
    )
    modules_to_save: list[str] | None = field(
        default=None, metadata={"help": "Modules that train whole and are saved with the adapter, such as lm_head."}
    )
    use_dora: bool | None = option(None, "DoRA: also train the length of each adapted row.")
    use_rslora: bool | None = option(None, "rsLoRA: the scale is alpha / sqrt(r).")
    load_in_4bit: bool = option(False, "Keep the frozen base in 4 bits. Needs the 4bit extra.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, lora_r=self.lora_r)
        if self.lora_alpha is not None and not self.lora_alpha > 0:
            raise UserError(f"--lora_alpha must be above 0; got {self.lora_alpha}.")
        if not 0 <= (self.lora_dropout or 0) < 1:
            raise UserError(f"--lora_dropout must be at least 0 and below 1; got {self.lora_dropout}.")


@dataclass(frozen=True)
class LayeredOptions(LoraOptions):
    """What a stage of the layered recipe takes besides. `layered.py` turns each into one of the other two."""

    method: Literal["lora", "continue", "full"] = option(
        "lora", "What a stage trains: a new adapter over the earlier ones, what the last stage did, or whole weights."
    )
    replay: float = option(0.25, "Examples of earlier stages to mix in, for each new example.")


RECIPES: dict[str, type[Options]] = {"lora": LoraOptions, "full": Options, "layered": LayeredOptions}


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse(recipe: str, argv: Sequence[str]) -> dict[str, Any]:
    """The values that the user gave, and no defaults. Flags win over the YAML file."""
    parser = _parser(recipe)
    flags, path = _flags(parser, argv)
    return _overridden(_values(parser, *_read_config(path), str(path)) if path else {}, flags)


def from_keywords(recipe: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """As `parse`, for flags that are given as Python values."""
    parser = _parser(recipe)
    flags, path = _keywords(parser, keywords)
    return _overridden(_values(parser, *_read_config(path), str(path)) if path else {}, flags)


def parse_stages(argv: Sequence[str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The values that all stages share, and each stage's own with its name. Flags win over both."""
    parser = _parser("layered")
    return _file_stages(parser, *_flags(parser, argv))


def stages_from_keywords(
    keywords: dict[str, Any], stages: Sequence[dict[str, Any]] | None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """As `parse_stages`. If the stages are given here and not in a file, their own values win."""
    parser = _parser("layered")
    flags, path = _keywords(parser, keywords)
    if not stages:
        return _file_stages(parser, flags, path)
    if path or not all(isinstance(stage.get("name"), str) for stage in stages):
        raise UserError("Give the stages either in a config, or as dicts that each have a name.")
    own = [_keywords(parser, {key: value for key, value in stage.items() if key != "name"})[0] for stage in stages]
    return flags, [values | {"name": stage["name"]} for values, stage in zip(own, stages, strict=True)]


def _keywords(parser: _Parser, keywords: dict[str, Any]) -> tuple[dict[str, Any], Path | None]:
    values = {
        key: list(value) if isinstance(value, tuple | set) else getattr(value, "value", value)
        for key, value in keywords.items()
    }
    path: Any = values.pop("config", None)
    return _values(parser, values, {}, "finetune()"), path and Path(path)


def _file_stages(
    parser: _Parser, flags: dict[str, Any], path: Path | None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    values, as_typed = _read_config(path) if path else ({}, {})
    listed = values.pop("stages", None)
    shared = _overridden(_values(parser, values, as_typed, str(path)), flags)
    if not listed or not isinstance(listed, list):
        raise UserError("The layered recipe needs a --config file with a list under 'stages:'.")
    stages = []
    for number, (stage, typed) in enumerate(zip(listed, as_typed["stages"], strict=True), 1):
        if not isinstance(stage, dict) or not isinstance(typed.get("name"), str):
            raise UserError(f"{path}: stage {number} needs a name, as in '- name: first'.")
        del stage["name"]
        own = _overridden(_values(parser, stage, typed, f"{path}, stage {typed['name']!r}"), flags)
        stages.append({key: value for key, value in own.items() if key not in flags} | {"name": typed["name"]})
    return shared, stages


def split(recipe: str, values: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The recipe's options, and the rest, which are `TrainingArguments`."""
    own = {entry.name for entry in dataclasses.fields(RECIPES[recipe])}
    options = RECIPES[recipe](**{key: value for key, value in values.items() if key in own})
    return options, {key: value for key, value in values.items() if key not in own}


def default_output_dir(recipe: str) -> str:
    return f"runs/{recipe}"


@functools.cache
def _parser(recipe: str) -> _Parser:
    parser = _Parser(
        (RECIPES[recipe], TrainingArguments), prog=f"emonavi {recipe}", usage="%(prog)s [flags]", allow_abbrev=False
    )
    parser.add_argument("--config", help="A YAML file of flat keys, named as the flags. Flags win over it.")
    defaults = {**CHANGED_DEFAULTS, "output_dir": default_output_dir(recipe)}
    for action in parser._actions:
        # With no defaults in the parser, its result holds exactly what was given.
        default, action.default = defaults.get(action.dest, action.default), argparse.SUPPRESS
        if action.type is string_to_bool:  # Also a switch whose default is None may stand alone.
            action.nargs, action.const = "?", True
        if action.dest in HELP:
            action.help = HELP[action.dest]
        elif action.help and default not in (None, "", argparse.SUPPRESS):
            action.help += f" (default: {default})"
    return parser


def _keys(parser: _Parser) -> set[str]:
    return {action.dest for action in parser._actions} - {"help", "config"}


def _flags(parser: _Parser, argv: Sequence[str]) -> tuple[dict[str, Any], Path | None]:
    known, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise UserError(f"Unknown argument {name}.{_suggestion(name.lstrip('-'), {*_keys(parser), 'config'}, '--')}")
    flags = vars(known)
    return flags, Path(flags.pop("config")) if "config" in flags else None


def _overridden(values: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag also replaces the file's other way to say the same, which would otherwise win or clash."""
    rivals = {"num_train_epochs": "max_steps", "train_file": "dataset_name", "dataset_name": "train_file"}
    beaten = [rival for key, rival in rivals.items() if key in flags]
    return {key: value for key, value in values.items() if key not in beaten} | flags


def _suggestion(name: str, keys: Iterable[str], prefix: str = "") -> str:
    names = list(keys)
    same_start = [key for key in names if key.partition("_")[0] == name.partition("_")[0]]
    nearest = difflib.get_close_matches(name, same_start, n=1) or difflib.get_close_matches(name, names, n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's values as YAML reads them, and as typed: YAML would read `no` as False and 007 as 7."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        values, as_typed = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected lines of the form 'key: value'.")
    return values, as_typed


def _values(parser: _Parser, values: dict[str, Any], as_typed: dict[str, Any], where: str) -> dict[str, Any]:
    """Check a file's or a call's values as the flags' parser does."""
    if unknown := [
        f"unknown key {key!r}.{_suggestion(str(key), _keys(parser))}" for key in values if key not in _keys(parser)
    ]:
        raise UserError(
            f"{where}: {unknown[0]}" if len(unknown) == 1 else "\n  ".join([f"{where}:", *unknown, OTHER_TOOLS])
        )
    given: dict[str, Any] = {}
    for key, value in values.items():
        if key == "metric" and callable(value):
            given[key] = value
        if value is None or value == [] or key in given:
            continue
        typed = as_typed.get(key, value)  # A key that YAML's << brought in is not among those typed here.
        if isinstance(value, list):
            words = [f"--{key}", *map(str, typed)]
        else:
            words = [f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else typed}"]
        try:
            given |= vars(parser.parse_args(words))
        except UserError as error:
            raise UserError(f"{where}: key {key!r}: {error}") from None
    return given
