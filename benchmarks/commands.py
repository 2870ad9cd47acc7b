"""What surrounds the steps, beside the stock way: starting up, `emonavi eval` and `emonavi merge --fold`.

    OMP_NUM_THREADS=1 python -m benchmarks.commands --data E2E_FOLDER

The two sides take turns, and the clock is processor time. Start-up runs from the real command to its first step, with
its child processes, a cached model, and rows that are not yet tokenized. `load` is the same without our scoring of
the held-out rows. The others leave the imports out.
"""

import argparse
import contextlib
import csv
import functools
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from benchmarks.race import frozen_dtype, has_bf16
from hf_emonavi import cli
from hf_emonavi.data.tokens import IGNORED

BIN = Path(sys.executable).parent
JOBS = ("start", "load", "eval", "fold")
TRL_FLAGS = "--use_peft --lora_r 16 --lora_target_modules all-linear --gradient_checkpointing false"


def until_printed(command: list[str | Path], sign: bytes) -> float:
    """The processor time that the command has taken when it prints this."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "--output_dir", f"{folder}/run"]
        bars = dict.fromkeys(("HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS"), "1")
        environment = os.environ | bars | {"HF_DATASETS_CACHE": folder}
        with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            printed = b""
            while sign not in printed:
                if not (more := process.stdout.read1()):
                    raise SystemExit(printed.decode())
                printed += more
            family = [*process.children(recursive=True), process]
            seconds = sum(sum(member.cpu_times()[:4]) for member in family)
            for member in family:
                member.kill()
    return seconds


def timed(action: Callable[[str], object]) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        action(f"{folder}/out")
        return time.process_time() - start


def emonavi(*argv: str | Path) -> None:
    if cli.main(list(map(str, argv))):
        raise SystemExit(1)


def stock_evaluation(adapter: Path, rows: list[dict[str, str]], out: str) -> None:
    """The adapter and its base, on rows sorted by length."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=frozen_dtype())
    tokenizer, examples = AutoTokenizer.from_pretrained(adapter), []
    tokenizer.pad_token = tokenizer.eos_token
    for row in rows:
        prompt, reply = tokenizer.encode(row["prompt"] + "\n"), tokenizer.encode(row["response"] + tokenizer.eos_token)
        examples.append({"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply})
    examples.sort(key=lambda example: len(example["input_ids"]))
    arguments = TrainingArguments(out, bf16=has_bf16(), use_cpu=not torch.cuda.is_available(), disable_tqdm=True)
    trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer))
    trainer.evaluate(examples)
    with model.disable_adapter():
        trainer.evaluate(examples)


def stock_fold(adapter: Path, out: str) -> None:
    AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(out)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(out)


def contests(model: str, rows: list[dict[str, str]], held_out: int, work: Path) -> dict[str, list[Callable[[], float]]]:
    """For each job, how to time ours and the stock way."""
    (work / "trl").mkdir()
    theirs = [{"prompt": row["prompt"] + "\n", "completion": row["response"]} for row in rows]
    for name, part in (("train.json", rows), ("held.json", rows[:held_out]), ("trl/train.json", theirs)):
        (work / name).write_text(json.dumps(part), encoding="utf-8")
    adapter, config = work / "adapter", LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(adapter)
    AutoTokenizer.from_pretrained(model).save_pretrained(adapter)
    lora = [BIN / "emonavi", "lora", "--model_name_or_path", model, "--train_file", work / "train.json"]
    sft = [BIN / "trl", "sft", "--model_name_or_path", model, "--dataset_name", work / "trl", *TRL_FLAGS.split()]
    sft += ["--dtype", frozen_dtype(), "--bf16", str(has_bf16())]
    sft += [] if torch.cuda.is_available() else ["--use_cpu"]
    evaluations = (
        lambda _: emonavi("eval", adapter, "--eval_file", work / "held.json", "--eval_answers", "0"),
        functools.partial(stock_evaluation, adapter, rows[:held_out]),
    )
    folds = (lambda out: emonavi("merge", adapter, "--fold", "--output_dir", out), lambda out: stock_fold(adapter, out))
    return {
        # The last that each prints before its first step: a plain line, and an empty bar.
        "start": [lambda: until_printed(lora, b"Training from step"), lambda: until_printed(sft, b"?it/s]")],
        "load": [lambda: until_printed(lora, b"tokens in a micro-batch"), lambda: until_printed(sft, b"?it/s]")],
        "eval": [functools.partial(timed, action) for action in evaluations],
        "fold": [functools.partial(timed, action) for action in folds],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--held_out", type=int, default=64, help="rows to evaluate")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (args.data / "eval.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"prompt": row["mr"], "response": row["ref"]} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as work:
        sides = contests(args.model, rows, args.held_out, Path(work))
        for job in args.jobs:
            rounds = [[side() for side in sides[job]] for _ in range(args.rounds)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{job}: {ours:.1f} s against {theirs:.1f} s, {ours / theirs:.2f} of it", flush=True)


if __name__ == "__main__":
    main()
