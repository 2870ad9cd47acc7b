"""Count what one step would ask of a GPU, on tensors that have shapes but no values. It needs no GPU and no Triton.

python -m benchmarks.counts [--model 8B]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import MODELS, Shapes, as_trainer_groups, shapes_of
from hf_emonavi.optim import CLASSES
from hf_emonavi.optim.backends import batched, gpu

WORLD = 8
META = torch.device("meta")
_NO_KERNEL = {"empty", "empty_like", "new_empty", "_unsafe_view", "wait_tensor", "_wrap_tensor_autograd"}


@dataclass
class Counts:
    waits: int = 0
    launches: int = 0
    moved: int = 0  # bytes read and written
    temporaries: int = 0  # bytes, at their peak


def _launches(name: str, args: tuple[Any, ...]) -> int:
    """CUDA takes lists in runs: `cat` of 128 tensors, and a foreach of up to 64 pairs or 320 chunks of 65,536."""
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / 128)
    if name.startswith(("_foreach", "_fused")):
        return max(math.ceil(len(args[0]) / 64), math.ceil(sum(math.ceil(x.numel() / 2**16) for x in args[0]) / 320))
    return 1


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.alive = Counts(), 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if given and name in ("_to_copy", "_local_scalar_dense") and given[0].is_meta:
            to_host = name != "_to_copy" or kwargs.get("device", META).type == "cpu"
            if to_host:
                self.counts.waits += not kwargs.get("non_blocking")
                self.counts.launches += 1
                return torch.ones(given[0].shape, dtype=given[0].dtype) if name == "_to_copy" else 1.0
        result = operation(*args, **kwargs)
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if operation.is_view or not any(x.is_meta for x in given + made):
            return result
        self.counts.waits += name == "_to_copy" and given[0].is_cpu and not kwargs.get("non_blocking")
        if name not in _NO_KERNEL:
            self.counts.launches += _launches(name, args)
            self.counts.moved += sum(x.nbytes for x in given + made)
        known = {id(x.untyped_storage()) for x in given}
        for storage in (x.untyped_storage() for x in made if id(x.untyped_storage()) not in known):
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, size: int) -> None:
        self.alive += size
        self.counts.temporaries = max(self.counts.temporaries, self.alive)

    @contextlib.contextmanager
    def as_a_gpu(self) -> Iterator[None]:
        """A Triton kernel reads each of its columns once, and writes all but the gradient."""

        def launch(name: str, block: Any, columns: Any, *rest: Any) -> torch.Tensor:
            self.counts.moved += sum(x.nbytes for x in block.grads) + 2 * sum(x.nbytes for c in columns for x in c)
            return stock(name, block, columns, *rest)

        def kernel(table: Any, rows: int, chunks: torch.Tensor, sums: torch.Tensor, *_: Any, **__: Any) -> None:
            self.counts.launches += 1
            self.counts.moved += chunks.nbytes + sums.nbytes

        stock, grids = gpu._launch, collections.defaultdict(lambda: kernel)
        with (
            mock.patch.multiple(gpu, DEVICES={"meta"}, _trusted={META: True}, _launch=launch, _kernel=lambda _: grids),
            mock.patch.object(gpu, "agree"),
            mock.patch.object(batched, "HAS_FUSED_ADAM", {"meta"}),
            self,
        ):
            yield


@contextlib.contextmanager
def _processes() -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=WORLD - 1, world_size=WORLD, store=FakeStore())
    try:
        with mock.patch.object(dist, "get_backend_config", return_value="meta:fake"):
            yield
    finally:
        dist.destroy_process_group()


def count(shapes: Shapes, dtype: torch.dtype, engine: str = "single", member: str = "navi", **options: Any) -> Counts:
    """Of `observe` plus `step`, once the state exists. `engine` is "single", "ddp" or "fsdp2"."""
    with contextlib.nullcontext() if engine == "single" else _processes():
        mesh = init_device_mesh("cpu", (WORLD,)) if engine == "fsdp2" else None

        def tensor(shape: tuple[int, ...]) -> torch.Tensor:
            own = torch.empty((shape[0] // WORLD, *shape[1:]) if mesh else shape, dtype=dtype, device=META)
            return DTensor.from_local(own, mesh, [Shard(0)]) if mesh else own

        params = {name: tensor(shape).requires_grad_() for name, shape in shapes.items()}
        for name, param in params.items():
            param.grad = tensor(shapes[name])
        optimizer, loss = CLASSES[member](as_trainer_groups(params), **options), torch.empty((), device=META)
        for _ in range(2):
            with (counter := _Counter()).as_a_gpu():
                optimizer.observe(loss)
                optimizer.step()
    return counter.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="8B", choices=MODELS, help="whose shapes to use")
    model = parser.parse_args().model
    (lora, full), (_, short) = shapes_of(model), shapes_of(model, blocks=1)
    cases: dict[str, tuple[Shapes, torch.dtype, dict[str, Any]]] = {}
    for engine in ("single", "ddp", "fsdp2"):
        where = "" if engine == "single" else f", {engine.upper()} on {WORLD} processes"
        cases[f"LoRA r=16{where}"] = lora, torch.float32, {"engine": engine}
        cases[f"Full, fp32{where}"] = full, torch.float32, {"engine": engine}
    cases["Full, bf16"] = full, torch.bfloat16, {}
    cases["Full, fp32, β₁ = 0.9"] = full, torch.float32, {"betas": (0.9, 0.999)}
    print("| | Host waits | Launches | Bytes moved per parameter | Temporaries, GB |\n|---|---|---|---|---|")
    for name, (shapes, dtype, options) in cases.items():
        found = count(shapes, dtype, **options)
        held = sum(map(math.prod, shapes.values())) / (WORLD if options.get("engine") == "fsdp2" else 1)
        print(
            f"| {name} | {found.waits} | {found.launches} | {found.moved / held:.1f} | {found.temporaries / 1e9:.2f} |"
        )
    # Temporaries depend on the largest tensor, and not on the number of blocks.
    peaks = {member: count(short, torch.bfloat16, member=member, path="fused").temporaries for member in CLASSES}
    print("\nTemporaries on the fused path in bf16, GB:", ", ".join(f"{m} {x / 1e9:.2f}" for m, x in peaks.items()))


if __name__ == "__main__":
    main()
