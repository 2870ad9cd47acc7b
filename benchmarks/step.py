"""Time `observe` plus `step` against `clip_grad_norm_` plus fused AdamW in float32, on SmolLM2-135M's shapes.

python -m benchmarks.step [--device cuda] [--model 1B] [--peers | --family]
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from hf_emonavi.optim import CLASSES, EmoNavi

# SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B: vocabulary, embedding matrices, hidden, key, MLP and blocks.
MODELS = {
    "135M": (49152, 1, 576, 192, 1536, 30),
    "1B": (128256, 1, 2048, 512, 8192, 16),
    "8B": (128256, 2, 4096, 1024, 14336, 32),
}
RANK = 16
TENSORS_MOVED = 10  # by our step: 1 read to measure, then 5 read and 4 written
BYTES_NEEDED = 40  # per parameter: the source of the gradients, the baseline and us

Shapes = list[tuple[int, ...]]


def shapes_of(model: str, memory: float = math.inf) -> tuple[Shapes, Shapes]:
    """Those of LoRA and of the whole model. If that does not fit in `memory`, it is as many blocks as do."""
    vocabulary, embeddings, hidden, key, mlp, blocks = MODELS[model]
    linear = [(hidden, hidden)] * 2 + [(key, hidden)] * 2 + [(mlp, hidden)] * 2 + [(hidden, mlp)]
    lora: Shapes = [shape for rows, columns in linear * blocks for shape in ((RANK, columns), (rows, RANK))]
    block: Shapes = [*linear, (hidden,), (hidden,)]
    full = [*[(vocabulary, hidden)] * embeddings, *block * blocks, (hidden,)]
    if BYTES_NEEDED * sum(map(math.prod, full)) > memory:
        full = block * max(1, int(memory / BYTES_NEEDED / sum(map(math.prod, block))))
    return lora, full


LORA, FULL = shapes_of("135M")

Step = Callable[[], object]
Maker = Callable[[list[torch.Tensor]], Step]


def clipped(cls: Any, **options: Any) -> Maker:
    def make(params: list[torch.Tensor]) -> Step:
        optimizer = cls(params, **options)
        getattr(optimizer, "train", lambda: None)()
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step(lambda: 2.0))

    return make


def emonavi(params: list[torch.Tensor], path: str = "auto", cls: type[EmoNavi] = EmoNavi) -> Step:
    optimizer, loss = cls(params, path=path), torch.tensor(2.0, device=params[0].device)
    return lambda: (optimizer.observe(loss), optimizer.step())


ADAMW = clipped(torch.optim.AdamW, lr=1e-4, weight_decay=0.0, fused=True)


def peers() -> dict[str, Maker]:
    import prodigyopt
    import pytorch_optimizer
    import schedulefree

    return {
        "Fused AdamW": ADAMW,
        "pytorch-optimizer's EmoNavi": clipped(pytorch_optimizer.EmoNavi),
        "Prodigy": clipped(prodigyopt.Prodigy),
        "Schedule-Free AdamW": clipped(schedulefree.AdamWScheduleFree),
    }


def seconds(step: Step, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def timer(make: Maker, grads: list[torch.Tensor], dtype: torch.dtype) -> Callable[[], float]:
    """Times one step. The gradients are written anew before each, and are large enough to be clipped."""
    params = [(grad * 5).to(dtype).requires_grad_() for grad in grads]
    for param in params:
        param.grad = torch.empty_like(param)
    step = make(params)

    def timed() -> float:
        torch._foreach_copy_([param.grad for param in params], grads)
        return seconds(step, grads[0].device.type)

    timed()  # creates the state
    return timed


def streamer(device: str) -> Callable[[], float]:
    """Measures the bytes per second, read plus written, of an in-place addition of two large tensors."""
    one, other = torch.ones(2, 2**27, device=device)
    return lambda: 3 * one.nbytes / min(seconds(lambda: one.add_(other), device) for _ in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="135M", choices=MODELS, help="whose shapes to use")
    parser.add_argument("--rounds", type=int, default=21, help="for EmoNavi; the slower optimizers get a quarter")
    parser.add_argument("--peers", action="store_true", help="also time other optimizers (needs the bench extra)")
    parser.add_argument("--family", action="store_true", help="time the nine members instead")
    args = parser.parse_args()
    torch.manual_seed(0)
    other = "triton" if args.device == "cuda" else "fused"
    makers: dict[str, Maker] = {
        "EmoNavi": emonavi,
        f'EmoNavi, `path="{other}"`': functools.partial(emonavi, path=other),
    }
    makers |= peers() if args.peers else {}
    lora, full = shapes_of(args.model, 0.9 * torch.cuda.mem_get_info()[0] if args.device == "cuda" else math.inf)
    cases = {
        "LoRA r=16": (lora, torch.float32),
        "Full, fp32": (full, torch.float32),
        "Full, bf16": (full, torch.bfloat16),
    }
    if args.family:
        makers = {cls.__name__: functools.partial(emonavi, cls=cls) for cls in CLASSES.values()}
        del cases["Full, bf16"]
    stream, peaks = streamer(args.device), []
    rows: dict[str, list[str]] = {name: [] for name in (*makers, "Baseline, ms", "EmoNavi's share of the bandwidth")}
    for shapes, dtype in cases.values():
        grads = [torch.randn(shape, device=args.device) * 0.01 for shape in shapes]
        baseline = timer(ADAMW, grads, torch.float32)
        for name, make in makers.items():
            timed = timer(make, grads, dtype)
            pairs = [(baseline(), timed()) for _ in range(args.rounds if name == "EmoNavi" else args.rounds // 4 + 2)]
            rows[name].append(f"{statistics.median(ours / theirs for theirs, ours in pairs):.2f}")
            if name == "EmoNavi":
                theirs, ours = map(statistics.median, zip(*pairs, strict=True))
                moved = TENSORS_MOVED * dtype.itemsize * sum(grad.numel() for grad in grads)
                peaks.append(stream())
                rows["Baseline, ms"].append(f"{theirs * 1e3:.1f}")
                rows["EmoNavi's share of the bandwidth"].append(f"{moved / ours / peaks[-1]:.0%}")
            del timed
        del baseline, grads
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    path = EmoNavi([torch.ones(1, device=args.device, requires_grad=True)]).paths()[0]
    print(f"{hardware}, {statistics.median(peaks) / 1e9:.0f} GB/s, torch {torch.__version__}, default path: {path}")
    print(f"{sum(map(math.prod, full)):,} parameters in full\n")
    for cells in (
        ["Time over the baseline's", *cases],
        ["---"] * (1 + len(cases)),
        *([name, *row] for name, row in rows.items()),
    ):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
