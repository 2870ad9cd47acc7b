"""Supervised tokens per second and peak memory of the LoRA recipe, technique by technique, beside TRL's SFTTrainer.

    python -m benchmarks.recipe_speed --data FOLDER

FOLDER holds GSM8K's train.jsonl and test.jsonl. Each line of the table runs in its own process, on the same rows in
fp32, with LoRA of rank 16 on all linear layers, 8 rows per step and no gradient checkpointing. With OMP_NUM_THREADS=1
on a CPU it counts processor time, so that other work on the machine matters little.
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultFlowCallback

from hf_emonavi import cli
from hf_emonavi.recipes import loss_trainer
from hf_emonavi.tasks import chunks, losses

BATCH = 8
HELD_OUT_ROWS = 16
TRL = {
    "TRL at its defaults": {},
    "TRL with padding_free": {"padding_free": True, "max_length": None},
    "TRL with rows grouped by length": {"train_sampling_strategy": "group_by_length"},
}
OURS = [
    "The recipe, with no technique",
    "+ logits for supervised tokens only",
    "+ logits in chunks",
    "+ rows of like length together",
]


def run_trl(model: str, rows: list[dict[str, str]], folder: str, settings: dict[str, Any]) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    shared = {"bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": BATCH}
    made = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        SFTConfig(folder, num_train_epochs=1, save_strategy="no", **shared, **settings),
        train_dataset=Dataset.from_list(
            [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows]
        ),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    made.train()
    made.save_model(f"{folder}/run")


def run_ours(model: str, rows: list[dict[str, str]], folder: str, techniques: int) -> None:
    if techniques < 1:
        losses.Scorer.sparing = lambda *_: contextlib.nullcontext()
    if techniques < 2:
        chunks.has_plain_logits = lambda *_: False
    if techniques < 3:
        loss_trainer.SMALLEST_SPLIT_MODEL = float("inf")
    for name, part in (("train", rows), ("held", rows[:1])):
        Path(folder, f"{name}.json").write_text(json.dumps(part), encoding="utf-8")
    flags = [
        "--model_name_or_path",
        model,
        "--output_dir",
        f"{folder}/run",
        "--num_train_epochs",
        "1",
        "--bf16",
        "false",
    ]
    if cli.main(["lora", *flags, "--train_file", f"{folder}/train.json", "--eval_file", f"{folder}/held.json"]):
        raise SystemExit(1)


@torch.no_grad()
def held_out_loss(model: str, folder: str, rows: list[dict[str, str]]) -> float:
    """Of the saved adapter, on the answers and their closing token."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), folder)
    total = count = 0
    for row in rows:
        prompt, answer = tokenizer([row["question"] + "\n", row["answer"] + tokenizer.eos_token])["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += len(answer) * trained(torch.tensor([prompt + answer]), labels=labels).loss.item()
        count += len(answer)
    return total / count


def measure(name: str, model: str, rows: list[dict[str, str]], held_out: list[dict[str, str]]) -> tuple[float, ...]:
    """Seconds per step, the peak memory in GB, and the held-out loss."""
    ends: list[float] = []
    clock = time.process_time if torch.get_num_threads() == 1 and not torch.cuda.is_available() else time.perf_counter
    stock = DefaultFlowCallback.on_step_end

    def on_step_end(*args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(clock())
        return stock(*args, **kwargs)

    DefaultFlowCallback.on_train_begin = lambda *_, **__: ends.append(clock())
    DefaultFlowCallback.on_step_end = on_step_end
    with tempfile.TemporaryDirectory() as folder:
        if name in TRL:
            run_trl(model, rows, folder, TRL[name])
        else:
            run_ours(model, rows, folder, OURS.index(name))
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
        return (ends[-1] - ends[0]) / (len(ends) - 1), peak / 1e9, held_out_loss(model, f"{folder}/run", held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    rows, held_out = (
        [json.loads(line) for line in (args.data / name).read_bytes().splitlines()[:count]]
        for name, count in (("train.jsonl", BATCH * args.steps), ("test.jsonl", HELD_OUT_ROWS))
    )
    answers = AutoTokenizer.from_pretrained(args.model)([row["answer"] for row in rows], add_special_tokens=False)
    per_step = sum(len(ids) + 1 for ids in answers["input_ids"]) / args.steps

    results = {}
    for name in (*TRL, *OURS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, args.model, rows, held_out).result()
        print(name, results[name], file=sys.stderr)
    baseline = results[next(iter(TRL))][0]
    print(
        "| | Supervised tokens per second | Over TRL's defaults | Peak memory | Held-out loss |\n|---|---|---|---|---|"
    )
    for name, (seconds, peak, loss) in results.items():
        print(f"| {name} | {per_step / seconds:.0f} | {baseline / seconds:.2f} | {peak:.1f} GB | {loss:.4f} |")


if __name__ == "__main__":
    main()
