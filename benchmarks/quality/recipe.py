"""A case as a user of the recipes runs it: two files and a command. The saved result is loaded by stock libraries."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from peft import PeftModel

from benchmarks.quality import tokens
from benchmarks.quality.bench import Bench
from benchmarks.quality.corpora import Row
from hf_emonavi import cli

TASKS = ("chat", "classes")


def _class_names(bench: Bench) -> list[str]:
    return [f"class {number:03}" for number in range(len(bench.names))]


def _write(path: Path, rows: list[Row], bench: Bench) -> Path:
    classes = dict(zip(bench.names, _class_names(bench), strict=True))
    records = (
        {"text": row[0], "label": classes[row[1]]} if classes else {"messages": tokens.messages(row)} for row in rows
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def train(bench: Bench, seed: int) -> Any:
    case = bench.case
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = {
            "model_name_or_path": bench.source,
            "train_file": _write(folder / "train.jsonl", bench.rows.train, bench),
            "eval_file": _write(folder / "validation.jsonl", bench.rows.validation, bench),
            "output_dir": folder / "run",
            "max_steps": case.steps,
            "per_device_train_batch_size": case.batch,
            "max_length": case.max_length,
            "bf16": bench.bf16,
            "seed": seed,
            "save_strategy": "no",
        } | ({"lora_r": case.lora_rank, "lora_alpha": 2 * case.lora_rank} if case.lora_rank else {})
        if cli.main(["lora" if case.lora_rank else "full", *(f"--{flag}={value}" for flag, value in flags.items())]):
            raise RuntimeError(f"The recipe failed on {case.name}.")
        if bench.names and json.loads((folder / "run" / "labels.json").read_bytes()) != _class_names(bench):
            raise RuntimeError(f"The recipe numbered the classes of {case.name} in another order.")
        if case.lora_rank:
            return PeftModel.from_pretrained(bench.load(bench.source), folder / "run")
        return bench.load(str(folder / "run"))
