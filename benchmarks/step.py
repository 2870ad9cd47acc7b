"""Time `observe` plus `step` against `clip_grad_norm_` plus fused AdamW in float32, on a model's shapes.

python -m benchmarks.step [--device cuda] [--model 1B] [--peers | --family | --share]
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.shapes import MODELS, Shapes, llama, shapes_of
from hf_emonavi.optim import CLASSES, EmoNavi

BYTES_NEEDED = 42  # per parameter: the source of the gradients, the baseline and us

Named = dict[str, torch.Tensor]
Step = Callable[[], object]
Maker = Callable[[Named], Step]
Table = dict[str, dict[str, float]]  # by row, then by column


def clipped(cls: Any, **options: Any) -> Maker:
    def make(named: Named) -> Step:
        params = list(named.values())
        optimizer = cls(params, **options)
        getattr(optimizer, "train", lambda: None)()
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step(lambda: 2.0))

    return make


def emonavi(named: Named, cls: type[EmoNavi] = EmoNavi, **options: Any) -> Step:
    optimizer, loss = cls(named.items(), **options), next(iter(named.values())).new_full((), 2.0)
    return lambda: (optimizer.observe(loss), optimizer.step())


ADAMW = clipped(torch.optim.AdamW, lr=1e-4, weight_decay=0.0, fused=True)
MATRIX = "EmoNavi, with the matrix direction"
OURS: dict[str, Maker] = {
    "EmoNavi, with Adam's direction": functools.partial(emonavi, direction="adam"),
    "The same with β₁ = 0.9": functools.partial(emonavi, direction="adam", betas=(0.9, 0.999)),
    'With β₁ = 0 and `path="fused"`': functools.partial(emonavi, direction="adam", path="fused"),
    MATRIX: emonavi,
}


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


def clock(device: str) -> float:
    """On one thread this is CPU time, which other programs disturb less."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def timer(make: Maker, grads: Named, dtype: torch.dtype, device: str) -> Callable[[], float]:
    """Times one step. The gradients are written anew before each, and are large enough to be clipped."""
    params = {name: (grad * 5).to(dtype).requires_grad_() for name, grad in grads.items()}
    for param in params.values():
        param.grad = torch.empty_like(param)
    step = make(params)

    def timed() -> float:
        torch._foreach_copy_([param.grad for param in params.values()], list(grads.values()))
        start = clock(device)
        step()
        return clock(device) - start

    timed()  # creates the state
    return timed


def fitting(model: str, device: str, most: int | None = None) -> tuple[Shapes, Shapes]:
    """Where a whole model does not fit beside the baseline, it has as many blocks as do."""
    memory = 0.9 * torch.cuda.mem_get_info()[0] if device == "cuda" else math.inf
    shorter = (shapes_of(model, blocks)[1] for blocks in range(most or MODELS[model].blocks, 0, -1))
    full = next(shapes for shapes in shorter if BYTES_NEEDED * sum(map(math.prod, shapes.values())) <= memory)
    return shapes_of(model)[0], full


def measure(makers: dict[str, Maker], model: str, device: str, rounds: int, blocks: int | None = None) -> Table:
    """Medians of the ratio to the baseline, which is timed in turn with each."""
    torch.manual_seed(0)
    lora, full = fitting(model, device, blocks)
    cases = {
        "LoRA r=16": (lora, torch.float32),
        "Full, fp32": (full, torch.float32),
        "Full, bf16": (full, torch.bfloat16),
    }
    table: Table = {name: {} for name in (*makers, "The baseline, in ms", "Parameters, in millions")}
    for case, (shapes, dtype) in cases.items():
        grads = {name: torch.rand(shape, device=device).sub_(0.5).mul_(0.03) for name, shape in shapes.items()}
        baseline, times = timer(ADAMW, grads, torch.float32, device), []
        for name in (name for name in makers if name != MATRIX or shapes is lora):
            timed = timer(makers[name], grads, dtype, device)
            pairs = [(baseline(), timed()) for _ in range(rounds)]
            table[name][case] = statistics.median(ours / theirs for theirs, ours in pairs)
            times += [theirs for theirs, _ in pairs]
            del timed
        table["The baseline, in ms"][case] = 1e3 * statistics.median(times)
        table["Parameters, in millions"][case] = sum(map(math.prod, shapes.values())) / 1e6
        del baseline, grads
    return table


def share_of_training(model: str, rounds: int) -> float:
    """What the matrix direction adds to Adam's, as a share of a whole LoRA step on 4 rows of 256 tokens, on a CPU."""
    net, ids = llama(model, lora=True), torch.arange(1024).view(4, 256) % MODELS[model].vocabulary
    trained = {name: param for name, param in net.named_parameters() if param.requires_grad}
    steps, shares = [emonavi(trained, direction=direction) for direction in ("adam", "matrix")], []
    for _ in range(1 + rounds):
        net.zero_grad()
        times = [clock("cpu")]
        with torch.autocast("cpu", torch.bfloat16):
            loss = net(input_ids=ids, labels=ids).loss
        for part in (loss.backward, *steps):
            part()
            times.append(clock("cpu"))
        passes, adam, matrix = (later - earlier for earlier, later in itertools.pairwise(times))
        shares.append((matrix - adam) / (passes + matrix))
    return statistics.median(shares[1:])


def markdown(corner: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [[name, *(f"{row[c]:,.2f}" if c in row else "" for c in columns)] for name, row in table.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ([corner, *columns], ["---"] * (1 + len(columns)), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="135M", choices=MODELS, help="whose shapes to use")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--blocks", type=int, help="the most blocks of full weights, to need less memory")
    parser.add_argument("--peers", action="store_true", help="also time other optimizers (needs the bench extra)")
    parser.add_argument("--family", action="store_true", help="time the nine members instead")
    parser.add_argument("--share", action="store_true", help="the matrix direction's share of a training step instead")
    args = parser.parse_args()
    if args.share:
        print(f"The matrix direction takes {share_of_training(args.model, args.rounds):.1%} of a training step.")
        return
    family = {cls.__name__: functools.partial(emonavi, cls=cls, direction="adam") for cls in CLASSES.values()}
    makers = family if args.family else OURS | (peers() if args.peers else {})
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    path = EmoNavi([torch.ones(1, device=args.device, requires_grad=True)]).paths()[0]
    print(f"{hardware}, torch {torch.__version__}, default path: {path}\n")
    table = measure(dict(makers), args.model, args.device, args.rounds, args.blocks)
    print(markdown("Time over the baseline's", table))


if __name__ == "__main__":
    main()
