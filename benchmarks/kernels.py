"""Three means of building the CPU kernel: the update's pass in float32, and the wait before a process's first step.

    pip install numba
    python -m benchmarks.kernels

Numba and torch.compile get their best case, one flat tensor for each column, with no small tensors to loop over.
"""

from __future__ import annotations

import functools
import math
import statistics
import struct
from collections.abc import Callable

import numba
import torch
from torch import Tensor

from benchmarks.step import FULL, seconds
from hf_emonavi.optim import _native

SCALARS = (0.5, 0.9, 0.1, 0.999, 0.001, 1e-8, 1.0, 1e-4, 0.1)  # Move.for_kernels


def compiled(*columns: Tensor) -> float:
    table = struct.pack("6q", len(columns[0]), *(column.data_ptr() for column in columns))
    return _native.update(table, False, torch.get_num_threads(), struct.pack("9f", *SCALARS), bytes(16))


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _loop(w, g, m, v, mean, s):  # noqa: ANN001, ANN202
    factor, beta1, rest1, beta2, rest2, eps, keep, lr, weight = s
    slope = numba.float32(0)
    for i in numba.prange(len(w)):
        slope += g[i] * (w[i] - mean[i])
        m[i] = beta1 * m[i] + rest1 * (factor * g[i])
        v[i] = beta2 * v[i] + rest2 * (factor * g[i]) * (factor * g[i])
        w[i] = keep * w[i] - lr * m[i] / (math.sqrt(v[i]) + eps)
        mean[i] += weight * (w[i] - mean[i])
    return slope


def with_numba(*columns: Tensor) -> float:
    return _loop(*(column.numpy() for column in columns), tuple(torch.tensor(SCALARS).numpy()))


@torch.compile
def with_torch(w: Tensor, g: Tensor, m: Tensor, v: Tensor, mean: Tensor) -> Tensor:
    factor, beta1, rest1, beta2, rest2, eps, keep, lr, weight = SCALARS
    slope = (g * (w - mean)).sum()
    m.copy_(beta1 * m + rest1 * (factor * g))
    v.copy_(beta2 * v + rest2 * (factor * g) ** 2)
    w.copy_(keep * w - lr * m / (v.sqrt() + eps))
    mean.lerp_(w, weight)
    return slope


def main() -> None:
    columns = [torch.rand(sum(map(math.prod, FULL))) for _ in range(5)]
    means: dict[str, Callable[..., object]] = {
        "C extension": compiled,
        "Numba": with_numba,
        "`torch.compile`": with_torch,
    }
    passes = {name: functools.partial(function, *columns) for name, function in means.items()}
    first = {name: seconds(run, "cpu") for name, run in passes.items()}
    rounds = [{name: seconds(run, "cpu") for name, run in passes.items()} for _ in range(11)]
    print("| Means | Time over the C extension's | First call |\n|---|---|---|")
    for name in passes:
        ratio = statistics.median(times[name] / times["C extension"] for times in rounds)
        print(f"| {name} | {ratio:.2f} | {first[name]:.1f} s |")


if __name__ == "__main__":
    main()
