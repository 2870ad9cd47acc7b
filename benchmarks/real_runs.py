"""One real run each of the LoRA and the full recipe, for the cards in model_cards/.

    python -m benchmarks.real_runs --data FOLDER

FOLDER holds oasst/en_100_tree.jsonl and banking77/{train,test}.csv. Further flags go to both runs.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.recipe_runs import add_run_flags, pool, run_recipe, write_summary


def chats(message: dict[str, Any], before: tuple[dict[str, str], ...] = ()) -> Iterator[list[dict[str, str]]]:
    """Each path from an OpenAssistant tree's root to a leaf."""
    path = (*before, {"role": message["role"], "content": message["text"]})
    if not message["replies"]:
        yield list(path)
    for reply in message["replies"]:
        yield from chats(reply, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--chat_steps", default="-1", help="left out, the run stops automatically")
    parser.add_argument("--classifier_steps", default="-1", help="likewise")
    add_run_flags(parser, "real_runs")
    args, further = parser.parse_known_args()

    args.output_dir.mkdir(parents=True, exist_ok=True)
    oasst = args.output_dir / "oasst.jsonl"
    trees = map(json.loads, (args.data / "oasst/en_100_tree.jsonl").read_bytes().splitlines())
    oasst.write_text("".join(json.dumps({"messages": chat}) + "\n" for tree in trees for chat in chats(tree["prompt"])))
    banking = [
        "--train_file",
        str(args.data / "banking77/train.csv"),
        "--eval_file",
        str(args.data / "banking77/test.csv"),
    ]
    commands = {
        "lora-oasst": ["--model_name_or_path", args.model, "--train_file", str(oasst), "--max_steps", args.chat_steps],
        "full-banking77": [
            "--model_name_or_path",
            args.encoder,
            *banking,
            "--per_device_train_batch_size",
            "32",
            "--max_steps",
            args.classifier_steps,
        ],
    }

    def run(name: str) -> dict[str, Any]:
        flags = [*commands[name], "--seed", str(args.seed), *further]
        result = run_recipe(name.partition("-")[0], args.output_dir / name, flags)
        return {key: value for key, value in result.items() if key != "history"}

    with pool(args.parallel, len(commands)) as runs:
        summary = dict(zip(commands, runs.map(run, commands), strict=True))
    print(json.dumps(summary, indent=2))
    write_summary(args.output_dir, summary)


if __name__ == "__main__":
    main()
