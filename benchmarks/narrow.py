"""The held-out loss of full fine-tuning with bf16 weights, over that with fp32 weights, both under bf16 autocast.

    python -m benchmarks.narrow --data FOLDER [--causes | --twin]

SmolLM2-135M writes Banking77 questions. Every result is scored by the fp32 model, under the same autocast.
--twin uses no autocast, so it also suits a CPU without bf16.
"""

from __future__ import annotations

import argparse
import csv
import math
import random
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_emonavi import EmoNavi
from hf_emonavi.control import rate
from hf_emonavi.trainer.settings import parse_optim_args

MODEL = "HuggingFaceTB/SmolLM2-135M"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The type that the optimizer stores, and that of the weights in the forward pass, which the activations follow.
RUNS = {"fp32": (torch.float32, torch.float32), "bf16": (torch.bfloat16, torch.bfloat16)}
CAUSES = {"bf16 storage alone": (torch.bfloat16, torch.float32), "bf16 passes alone": (torch.float32, torch.bfloat16)}

Batch = dict[str, torch.Tensor]


def batches(file: Path, count: int, size: int, seed: int) -> list[Batch]:
    with file.open(encoding="utf-8", newline="") as opened:
        rows = random.Random(seed).sample(list(csv.DictReader(opened)), count * size)
    tokenizer, made = AutoTokenizer.from_pretrained(MODEL), []
    tokenizer.pad_token = tokenizer.eos_token
    for first in range(0, len(rows), size):
        prompts = [f"{row['category']}:" for row in rows[first : first + size]]
        texts = [f"{prompt} {row['text']}\n" for prompt, row in zip(prompts, rows[first:], strict=False)]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
        starts = torch.tensor([len(ids) for ids in tokenizer(prompts)["input_ids"]])
        answer = batch["attention_mask"].bool() & (torch.arange(batch["input_ids"].shape[1]) >= starts[:, None])
        made.append(
            {"input_ids": batch["input_ids"].to(DEVICE), "labels": batch["input_ids"].where(answer, -100).to(DEVICE)}
        )
    return made


def loss_of(model: Any, batch: Batch, autocast: bool = True) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        return model(**batch, use_cache=False).loss


@torch.no_grad()
def score(model: Any, weights: list[torch.Tensor], test: list[Batch], autocast: bool = True) -> float:
    """It leaves these weights in the model, in float32."""
    for weight, param in zip(weights, model.parameters(), strict=True):
        param.grad, param.data = None, weight.detach().float()
    counts = [int((batch["labels"] >= 0).sum()) for batch in test]
    return sum(n * loss_of(model, batch, autocast).item() for n, batch in zip(counts, test, strict=True)) / sum(counts)


def held_out_loss(
    types: tuple[torch.dtype, torch.dtype], train: list[Batch], test: list[Batch], **options: Any
) -> float:
    stored, passes = types
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=passes, attn_implementation="eager").to(DEVICE)
    params = list(model.parameters())
    weights = params if stored == passes else [param.detach().to(stored).requires_grad_() for param in params]
    optimizer = EmoNavi(weights, **options)
    for batch in train:
        model.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        for weight, param in zip(weights, params, strict=True):
            weight.grad = param.grad.to(stored)
        optimizer.step(lambda loss=loss: loss)
        if weights is not params:
            torch._foreach_copy_([param.data for param in params], [weight.data for weight in weights])
    optimizer.eval()
    return score(model, weights, test)


def distance(one: list[torch.Tensor], other: list[torch.Tensor]) -> float:
    return math.hypot(*((a.detach().float() - b.detach()).norm().item() for a, b in zip(one, other, strict=True)))


@mock.patch.object(rate, "MOST_MOMENTUM", 0.0)  # which 16-bit weights go without
def twin(train: list[Batch], test: list[Batch], **options: Any) -> None:
    """A bf16 copy takes the gradients and the rates of an fp32 run, so that only rounding sets them apart."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    wide = list(model.parameters())
    start = [param.detach().bfloat16() for param in wide]
    narrow = [weight.clone().requires_grad_() for weight in start]
    leader, follower = EmoNavi(wide, **options), EmoNavi(narrow, **options)
    for batch in train:
        model.zero_grad()
        loss = loss_of(model, batch, autocast=False)
        loss.backward()
        for weight, param in zip(narrow, wide, strict=True):
            weight.grad = param.grad.bfloat16()
        follower.control = leader.control
        for optimizer in (leader, follower):
            optimizer.step(lambda loss=loss: loss)
    print(f"The last step's size: {leader.telemetry()['step_size']:.2g}")
    leader.eval()
    follower.eval()
    exact = [param.detach() for param in wide]
    results = {"fp32": exact, "fp32, rounded at the end": [w.bfloat16() for w in exact], "bf16": narrow}
    for name, weights in results.items():
        error, loss = distance(weights, exact) / distance(start, exact), score(model, weights, test, autocast=False)
        print(f"{name}: {loss:.4f}, and off by {error:.2f} of the distance travelled", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100, help="of 4 rows")
    parser.add_argument("--optim_args", default="")
    parser.add_argument(
        "--causes", action="store_true", help="also tell the storage from the forward and backward passes"
    )
    parser.add_argument("--twin", action="store_true", help="instead, round a copy of one fp32 run as it goes")
    args = parser.parse_args()
    train = batches(args.data / "banking77" / "train.csv", args.steps, 4, args.seed)
    test, losses = batches(args.data / "banking77" / "test.csv", 15, 20, 0), {}
    if args.twin:
        return twin(train, test[:5], **parse_optim_args(args.optim_args))
    for name, types in (RUNS | (CAUSES if args.causes else {})).items():
        losses[name] = held_out_loss(types, train, test, **parse_optim_args(args.optim_args))
        print(f"{name}: {losses[name]:.4f}, {losses[name] / losses['fp32']:.4f} times that of fp32", flush=True)


if __name__ == "__main__":
    main()
