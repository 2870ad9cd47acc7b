"""Time `observe` plus `step` against `clip_grad_norm_` plus fused AdamW, on SmolLM2-135M's shapes.

python benchmarks/step.py [--device cuda]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from hf_emonavi import EmoNavi

VOCAB, HIDDEN, KEY_VALUE, MLP, BLOCKS, RANK = 49152, 576, 192, 1536, 30, 16
LINEAR = [(HIDDEN, HIDDEN)] * 2 + [(KEY_VALUE, HIDDEN)] * 2 + [(MLP, HIDDEN)] * 2 + [(HIDDEN, MLP)]
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "LoRA r=16": [shape for rows, columns in LINEAR * BLOCKS for shape in ((RANK, columns), (rows, RANK))],
    "Full": [(VOCAB, HIDDEN), *[*LINEAR, (HIDDEN,), (HIDDEN,)] * BLOCKS, (HIDDEN,)],
}


def adamw(params: list[torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(params, lr=1e-4, weight_decay=0.0, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def emonavi(params: list[torch.Tensor]) -> Callable[[], None]:
    optimizer = EmoNavi(params)
    loss = torch.tensor(2.0, device=params[0].device)

    def step() -> None:
        optimizer.observe(loss)
        optimizer.step()

    return step


def compare(shapes: list[tuple[int, ...]], device: str, rounds: int) -> tuple[list[float], list[float]]:
    """Seconds per step for AdamW and for EmoNavi, taken in turn. Every gradient is large enough to be clipped."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    grads = [torch.randn(shape, device=device) * 0.01 for shape in shapes]
    runs = []
    for make in (adamw, emonavi):
        params = [torch.randn(shape, device=device).mul_(0.05).requires_grad_() for shape in shapes]
        runs.append((params, make(params), []))
    for _ in range(3 + rounds):
        for params, step, times in runs:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            wait()
            start = time.perf_counter()
            step()
            wait()
            times.append(time.perf_counter() - start)
    return runs[0][2][3:], runs[1][2][3:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    torch.manual_seed(0)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}, float32, medians of {args.rounds} rounds\n")
    print("| Shapes | AdamW, ms | EmoNavi, ms | Ratio | Its quartiles |\n|---|---|---|---|---|")
    for name, shapes in SHAPES.items():
        theirs, ours = compare(shapes, args.device, args.rounds)
        low, ratio, high = statistics.quantiles(b / a for a, b in zip(theirs, ours, strict=True))
        milliseconds = " | ".join(f"{statistics.median(times) * 1e3:.1f}" for times in (theirs, ours))
        print(f"| {name} | {milliseconds} | {ratio:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
