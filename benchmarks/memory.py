"""Peak memory per parameter on SmolLM2-135M's shapes, through steps, a look at the average, and a save.

python -m benchmarks.memory [--device cuda]

On a CPU it is the growth of a new process's peak resident size, which needs Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import tempfile

import torch

from benchmarks.shapes import shapes_of
from hf_emonavi import EmoNavi

FULL = list(shapes_of("135M")[1].values())
CASES = {
    "EmoNavi, bf16": (torch.bfloat16, {}),
    "EmoNavi, fp32": (torch.float32, {}),
    "EmoNavi, fp32, β₁ = 0.9": (torch.float32, {"betas": (0.9, 0.999)}),
    "Fused AdamW, fp32": (torch.float32, None),
}


def use(shapes: list[tuple[int, ...]], name: str, device: str) -> int:
    """Returns the bytes in the weights, their gradients and the optimizer's state."""
    dtype, options = CASES[name]
    params = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    grads = [torch.randn_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = torch.optim.AdamW(params, fused=True) if options is None else EmoNavi(params, **options)
    for _ in range(3):
        optimizer.step(lambda: 2.0)
    if isinstance(optimizer, EmoNavi):
        optimizer.eval()
    with tempfile.TemporaryFile() as file:
        torch.save(optimizer.state_dict(), file)
    kept = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum(tensor.nbytes for tensor in (*params, *grads, *kept))


def measure(name: str, device: str) -> tuple[int, int]:
    def peak() -> int:
        on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.cuda.max_memory_allocated() if device == "cuda" else on_cpu

    use([(8,)], name, device)  # loads the libraries
    before = peak()
    return use(FULL, name, device), peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device, count = parser.parse_args().device, sum(torch.Size(shape).numel() for shape in FULL)
    print("| Bytes per parameter | Held | Peak |\n|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in CASES:
            held, peak = pool.apply(measure, (name, device))
            print(f"| {name} | {held / count:.1f} | {peak / count:.1f} |")


if __name__ == "__main__":
    main()
