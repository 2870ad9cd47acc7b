"""The held-out loss of full fine-tuning with bf16 weights, over that with fp32 weights.

    python -m benchmarks.narrow --data FOLDER

Weights, gradients, state and activations are all bf16. Both results are scored in fp32. A CPU multiplies bf16 matrices
slowly, so there a product is taken in fp32 and rounded, which is what a GPU's units compute.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.quality.cases import SMOLLM2, Case
from benchmarks.quality.train import DEVICE, Bench, Folders

CASE = Case("narrow", "", SMOLLM2, "causal", "banking77-reversed", rows=400, batch=4, steps=100, first_rate=0,
            max_length=32, held_out_rows=300, unrelated_rows=0)  # fmt: skip


class WideProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            return function(*(matrix.float() for matrix in args)).to(args[0].dtype)
        return function(*args, **(kwargs or {}))


def held_out_loss(bench: Bench, dtype: torch.dtype, seed: int) -> float:
    transformers.set_seed(seed)
    model = bench.fresh_model()
    for weight in model.parameters():  # not the buffers: rotary frequencies stay in fp32, as when loaded in bf16
        weight.data = weight.data.to(dtype)
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    emulated = dtype == torch.bfloat16 and DEVICE.type == "cpu"
    with tempfile.TemporaryDirectory() as folder, WideProducts() if emulated else contextlib.nullcontext():
        arguments = transformers.TrainingArguments(
            folder, optim="emonavi", max_steps=CASE.steps, per_device_train_batch_size=CASE.batch, seed=seed, **quiet
        )
        transformers.Trainer(model, arguments, bench.collate, bench.corpus.train).train()
    return bench.score(model.float(), bench.held_out)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    bench = Bench(CASE, Folders(args.data))
    for seed in range(args.seeds):
        narrow, wide = (held_out_loss(bench, dtype, seed) for dtype in (torch.bfloat16, torch.float32))
        print(f"Seed {seed}: bf16 {narrow:.4f}, fp32 {wide:.4f}, ratio {narrow / wide:.4f} (target: at most 1.005)")


if __name__ == "__main__":
    main()
