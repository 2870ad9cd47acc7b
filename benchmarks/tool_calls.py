"""Tune a chat model on Taskmaster's coffee orders, and count the held-out calls that stock Transformers gets right.

    python -m benchmarks.tool_calls --data FOLDER

FOLDER holds train.jsonl and test.jsonl in OpenAI's chat layout. The recipe is given Qwen 2.5's template, which has a
place for tools, and any further flags. Each test dialogue is cut before one of its calls, drawn at random. The model
answers greedily from the saved files, and its first call is compared with the real one.
"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.recipe_runs import run_recipe
from benchmarks.templates import shipped

MEASURES = ("A call that parses", "The right tool", "And the right arguments", "Stops by itself")
LONGEST_ANSWER = 128


def dialogues(path: Path, calls: int | None) -> list[dict[str, Any]]:
    """A file's dialogues. Those with more turns that call tools than `calls` end after so many."""
    found = list(map(json.loads, path.read_bytes().splitlines()))
    for messages in (dialogue["messages"] for dialogue in found):
        if calls and len(places := calling(messages)) > calls:
            del messages[places[calls - 1] + 1 :]
    return found


def calling(messages: list[Any]) -> list[int]:
    return [at for at, message in enumerate(messages) if message.get("tool_calls")]


def cases(held_out: list[dict[str, Any]], count: int) -> list[tuple[list[Any], list[Any], dict[str, Any]]]:
    """The messages before a call, the tools, and the call."""
    draw, found = random.Random(0), []
    for dialogue in held_out:
        messages = dialogue["messages"]
        for call in itertools.chain(*(message.get("tool_calls", []) for message in messages)):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if places := calling(messages):
            at = draw.choice(places)
            found.append((messages[:at], dialogue["tools"], messages[at]["tool_calls"][0]["function"]))
    return found[:count]


def first_call(text: str) -> dict[str, Any]:
    found = re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)
    try:
        call = json.loads(found[1]) if found else None
    except ValueError:
        return {}
    return call if isinstance(call, dict) and call.keys() >= {"name", "arguments"} else {}


def score(model: Any, tokenizer: Any, tests: list[Any]) -> list[int]:
    counts = [0] * len(MEASURES)
    for messages, tools, expected in tests:
        prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt.to(model.device), max_new_tokens=LONGEST_ANSWER, do_sample=False)
        answer = answer[0, prompt["input_ids"].shape[1] :]
        call = first_call(tokenizer.decode(answer))
        right = call.get("name") == expected["name"]
        results = (
            bool(call),
            right,
            right and call["arguments"] == expected["arguments"],
            len(answer) < LONGEST_ANSWER,
        )
        counts = [count + result for count, result in zip(counts, results, strict=True)]
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="train on the first dialogues only")
    parser.add_argument("--calls", type=int, help="end every dialogue after so many calls, to save time")
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/tool_calls"), help="a finished run is reused")
    args, further = parser.parse_known_args()
    rows, run = args.output_dir / "train.jsonl", args.output_dir / "run"
    rows.parent.mkdir(parents=True, exist_ok=True)
    chosen = dialogues(args.data / "train.jsonl", args.calls)[: args.rows]
    rows.write_text("".join(json.dumps(dialogue) + "\n" for dialogue in chosen), encoding="utf-8")
    flags = ["--model_name_or_path", args.model, "--train_file", str(rows), "--chat_template", shipped()["qwen2_5"]]
    results = run_recipe("lora", run, flags + further)
    print(f"{results['steps']} steps; held-out loss {results['eval_loss']:.3f}. {results['stop_reason']}\n", flush=True)

    tests = cases(dialogues(args.data / "test.jsonl", args.calls), args.tests)
    tokenizer = AutoTokenizer.from_pretrained(run)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| Of {len(tests)} | {' | '.join(MEASURES)} |\n|---|{'---|' * len(MEASURES)}")
    for name, kind, source in (("Before", AutoModelForCausalLM, args.model), ("After", AutoPeftModelForCausalLM, run)):
        counts = score(kind.from_pretrained(source, dtype=torch.float32).to(device), tokenizer, tests)
        print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main()
