"""How the automatic rate moves with a model's size, LoRA's rank and the batch, from gradients at the starting weights.

python -m benchmarks.quality.scale --data FOLDER
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.quality import tables
from benchmarks.quality.bench import DEVICE, Bench, Folders
from benchmarks.quality.cases import SMOL_1_7B, SMOL_CHAT, Case
from hf_emonavi import EmoNavi
from hf_emonavi.control import rate

SMOL_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCHES = 2  # whose gradients are measured
STEP = 100  # at which the rate is given
FIRST = Case("scale", SMOL_CHAT, "chat", "dolly", 32, 2, 1, 0.0, 16, 64, validation_rows=1, test_rows=1)


def rate_at_step(case: Case, folders: Folders) -> float:
    """Of a run whose loss and gradient stay as they start. One that halves its loss has 3.5 times this rate."""
    bench = Bench(case, folders)
    torch.manual_seed(0)
    model = bench.fresh_model(spare=False)
    optimizer = EmoNavi([weight for weight in model.parameters() if weight.requires_grad], lr=0.0, average=False)
    for number in range(BATCHES):
        optimizer.zero_grad()
        batch = bench.collate(bench.train[number * case.batch : (number + 1) * case.batch]).to(DEVICE)
        (loss := bench.losses(model, batch)[0].mean()).backward()
        optimizer.observe(loss)
        optimizer.step()
    known = optimizer.control.rate
    (group,) = known.groups.values()
    steady = rate.Sums({rate.BODY: (group.l1, group.l2)}, group.l2, 0.0)
    found, options = rate.Rate(), replace(optimizer.options, lr=None, average=True)
    for _ in range(STEP - 1):
        found = rate.plan(rate.learn(found, known.loss, steady, options), options)
    return found.groups[rate.BODY].value


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality.scale", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--larger", nargs="*", default=[SMOL_360, SMOL_1_7B], help="models beside the first")
    args = parser.parse_args()
    changes = [{}, {"lora_rank": 4}, {"lora_rank": 64}, {"batch": 8}, *({"model": name} for name in args.larger)]
    print(tables.markdown(["Model", "Rank", "Batch", f"Learning rate at step {STEP}"], []))
    for case in (replace(FIRST, **change) for change in changes):
        found = rate_at_step(case, Folders(args.data))
        print(f"| {case.model.partition('/')[2]} | {case.lora_rank} | {case.batch} | {found:.1e} |", flush=True)


if __name__ == "__main__":
    main()
