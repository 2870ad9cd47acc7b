"""Tokens per second, start-up time and peak memory of the recipes at their defaults, beside TRL's SFTTrainer.

    python -m benchmarks.recipe_speed --data FOLDER

FOLDER holds gsm8k/, e2e/ and oasst/ as their authors publish them. Each contender runs in its own process, on the same
rows and tokens, with LoRA of rank 16 on all linear layers and 8 rows a step. The processes take turns at each step, so
that other work on the machine slows all alike. With OMP_NUM_THREADS=1 on a CPU, the clock is processor time.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

BATCH, WARM_UP = 8, 2
OURS = "The recipe at its defaults"
TRL: dict[str, dict[str, Any]] = {
    "TRL at its defaults": {"gradient_checkpointing": True},
    "TRL, no checkpointing": {},
    "TRL, rows grouped by length": {"train_sampling_strategy": "group_by_length"},
    "TRL, padding_free": {"padding_free": True, "max_length": None},
}
Pair = tuple[str, str]


def pairs(folder: Path, name: str) -> Iterator[Pair]:
    """Short rows (E2E), middling ones (GSM8K), or a mix of short and long (the first exchanges of OASST)."""
    if name == "e2e":
        with (folder / "e2e/train.csv").open(encoding="utf-8") as file:
            yield from ((row["mr"], row["ref"]) for row in csv.DictReader(file))
        return
    path = folder / ("gsm8k/train.jsonl" if name == "gsm8k" else "oasst/en_100_tree.jsonl")
    for row in map(json.loads, path.read_bytes().splitlines()):
        if name == "gsm8k":
            yield row["question"], row["answer"]
        else:
            yield from ((row["prompt"]["text"], reply["text"]) for reply in row["prompt"]["replies"])


def run_trl(model: str, rows: list[Pair], folder: str, full: bool, settings: dict[str, Any]) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    shared = {"bf16": True, "gradient_checkpointing": False, "per_device_train_batch_size": BATCH}
    shared |= {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "logging_steps": 1000}
    shared |= {"model_init_kwargs": {"dtype": "float32" if full else "bfloat16"}}
    SFTTrainer(
        model,
        SFTConfig(folder, num_train_epochs=1, save_strategy="no", **shared | settings),
        train_dataset=Dataset.from_list([{"prompt": f"{prompt}\n", "completion": reply} for prompt, reply in rows]),
        peft_config=None
        if full
        else LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()


def run_ours(model: str, rows: list[Pair], folder: str, full: bool) -> None:
    from hf_emonavi import cli

    for name, part in (("train", rows), ("held", rows[:1])):
        records = [{"prompt": prompt, "response": reply} for prompt, reply in part]
        Path(folder, f"{name}.json").write_text(json.dumps(records), encoding="utf-8")
    flags = f"--num_train_epochs 1 --eval_strategy no --eval_answers 0 --output_dir {folder}/run".split()
    flags += ["--train_file", f"{folder}/train.json", "--eval_file", f"{folder}/held.json"]
    cli.main(["full" if full else "lora", "--model_name_or_path", model, *flags])


def contend(name: str, model: str, rows: list[Pair], full: bool, pipe: Connection) -> None:
    """Report the time before the first step, and of each step, with the peak memory; and wait for the next turn."""
    import torch
    from transformers import DefaultFlowCallback

    on_gpu = torch.cuda.is_available()
    clock = time.process_time if torch.get_num_threads() == 1 and not on_gpu else time.perf_counter
    start = [0.0 if clock is time.process_time else clock()]

    def report(*_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        pipe.send((clock() - start[0], torch.cuda.max_memory_allocated() if on_gpu else resident))
        if not pipe.recv():
            raise SystemExit
        start[0] = clock()

    DefaultFlowCallback.on_train_begin = DefaultFlowCallback.on_step_end = report
    with tempfile.TemporaryDirectory() as folder:
        if name == OURS:
            run_ours(model, rows, folder, full)
        else:
            run_trl(model, rows, folder, full, TRL[name])


def race(names: list[str], model: str, rows: list[Pair], full: bool) -> dict[str, list[tuple[float, float]]]:
    context = multiprocessing.get_context("spawn")
    pipes, processes, reports = {}, [], {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=contend, args=(name, model, rows, full, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        reports[name] = [pipes[name].recv()]
    for _ in range(len(rows) // BATCH):
        for name, pipe in pipes.items():
            pipe.send(True)
            reports[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=["e2e", "gsm8k", "oasst"], default=["e2e", "gsm8k", "oasst"])
    parser.add_argument("--trl", nargs="*", choices=list(TRL), default=list(TRL))
    parser.add_argument("--steps", type=int, default=30, help=f"timed steps, after {WARM_UP} more")
    parser.add_argument("--full", action="store_true", help="train all weights")
    args = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines = ["| Rows | | Tokens per second | Ours over it | Start-up | Peak memory |", "|---|---|---|---|---|---|"]
    for data in args.sets:
        sizes = {pair: len(tokenizer("\n".join(pair))["input_ids"]) + 1 for pair in pairs(args.data, data)}
        rows = random.Random(0).sample([pair for pair in sizes if sizes[pair] <= 1024], BATCH * (args.steps + WARM_UP))
        per_step = BATCH * sum(map(sizes.get, rows)) / len(rows)
        reports = race([OURS, *args.trl], args.model, rows, args.full)
        # Rows grouped by length begin with the longest, so leaving out the first steps favours that contender.
        seconds = {name: sum(spent for spent, _ in each[1 + WARM_UP :]) / args.steps for name, each in reports.items()}
        for name, each in reports.items():
            speed = f"{per_step / seconds[name]:.0f} | {seconds[name] / seconds[OURS]:.2f}"
            lines.append(f"| {data} | {name} | {speed} | {each[0][0]:.1f} s | {each[-1][1] / 1e9:.1f} GB |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
