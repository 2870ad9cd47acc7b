"""`emonavi lora`, `full` and `layered`: from flags to a run and its exit status."""

import functools
import gc
import importlib
import shlex
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from hf_emonavi import console

LEARNT_NOTHING = 3  # The exit status.
# What most runs need, on one screen. A test checks that each flag exists.
FLAGS = {
    "--model_name_or_path MODEL": "a Hub name or a folder",
    "--train_file FILE...": "files, patterns or folders; or --dataset_name for a Hub dataset",
    "--eval_file FILE...": "held-out rows; without any, some training rows are held out",
    "--output_dir FOLDER": "default: runs/{recipe}. The same command continues a run there",
    "--overwrite_output_dir": "delete that run, and start afresh",
    "--config FILE.yaml": "keys named as these flags",
    "--prompt_column, --response_column": "for a table with other names; or --text_column, --label_column",
    "--chat_template FILE": "in place of the model's",
    "--max_length N": "the most tokens in an example",
    "--metric NAME": "exact, number, json, wer, or your own FILE.py:NAME",
    "--time_limit 30m": "save the best so far after this long",
    "--max_steps N, --num_train_epochs N": "a fixed length, in place of the automatic stop",
    "--per_device_train_batch_size N": "default: chosen from the data",
    "--learning_rate RATE": "leave it out to have it found. If you set it, it is a real rate, not a multiplier",
    "--adapter FOLDER": "a LoRA adapter to go on from",
    "--num_processes N, --engine E": "default: every GPU, with ddp or fsdp2 as fits",
    "--push_to_hub, --hub_model_id NAME": "upload the result",
}
LORA_FLAGS = {
    "--lora_r N, --lora_alpha N": "default: 16, and twice the rank",
    "--lora_target_modules NAME...": "default: all-linear",
    "--load_in_4bit": "keep the frozen base in 4 bits",
}
LAYERED_FLAGS = {"--config FILE.yaml": "keys named as these flags, and the list of stages under 'stages:'"}


def short_help(recipe: str) -> str:
    flags = FLAGS | (LORA_FLAGS if recipe != "full" else {}) | (LAYERED_FLAGS if recipe == "layered" else {})
    lines = [f"usage: emonavi {recipe} --model_name_or_path MODEL --train_file FILE [flags]", ""]
    for flag, meaning in flags.items():
        lines += textwrap.wrap(
            meaning.format(recipe=recipe), 100, initial_indent=f"  {flag:<37}", subsequent_indent=" " * 39
        )
    return "\n".join(
        [*lines, "", "The rows choose the task. --help-all lists all flags, with those of TrainingArguments."]
    )


@functools.cache
def _import_libraries() -> None:
    """They make millions of objects that live for good. Searching those for garbage takes a fifth of the time."""
    gc.disable()
    try:
        importlib.import_module("hf_emonavi.recipes.finetune")
        gc.freeze()
    finally:
        gc.enable()


def run(recipe: str, argv: Sequence[str]) -> int:
    if not argv or {"-h", "--help"} & set(argv):
        print(short_help(recipe))
        raise SystemExit(0 if argv else 2)
    _import_libraries()
    from hf_emonavi.engines.launch import launch
    from hf_emonavi.recipes.finetune import run_recipe
    from hf_emonavi.recipes.layered import plan_stages
    from hf_emonavi.training.options import parse, parse_stages

    argv = ["--help" if word == "--help-all" else word for word in argv]
    values, stages = parse_stages(argv) if recipe == "layered" else (parse(recipe, argv), None)
    if stages:
        plan_stages(values, stages)
    if (status := launch(recipe, argv, _first_stage(values, stages) if stages else values)) is not None:
        return status
    again = ["emonavi", recipe, *argv, *["--overwrite_output_dir", "false"] * bool(values.get("overwrite_output_dir"))]
    with console.quiet_libraries():
        return status_of(lambda: run_recipe(recipe, values, stages, shlex.join(again)))


def status_of(make_result: Callable[[], Any]) -> int:
    try:
        return 0 if make_result().metrics.get("learnt", True) else LEARNT_NOTHING
    except SystemExit as stop:
        return int(stop.code or 0)


def _first_stage(shared: dict[str, Any], stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Its settings, with the method that needs the most memory in any stage."""
    values = {key: value for key, value in (shared | stages[0]).items() if key != "name"}
    return values | ({"method": "full"} if any((shared | stage).get("method") == "full" for stage in stages) else {})
