"""What a step would ask of a GPU, counted on Llama-8B's shapes."""

import math

import pytest
import torch

from benchmarks.counts import count
from benchmarks.shapes import shapes_of
from hf_emonavi.optim import CLASSES

LORA, FULL = shapes_of("8B")
GB = 10**9


@pytest.mark.parametrize("engine", ["single", "ddp", "fsdp2"])
@pytest.mark.parametrize(("dtype", "most_bytes"), [(torch.float32, 42), (torch.bfloat16, 22)])
def test_full_weights(engine, dtype, most_bytes):
    found = count(FULL, dtype, engine, betas=(0.9, 0.999))
    held = sum(map(math.prod, FULL.values())) / (8 if engine == "fsdp2" else 1)
    assert found.waits == 0
    assert 4 <= found.launches <= 40
    assert 10 * dtype.itemsize <= found.moved / held <= most_bytes
    assert found.temporaries <= GB


@pytest.mark.parametrize("engine", ["single", "ddp", "fsdp2"])
def test_lora_with_the_matrix_direction(engine):
    found = count(LORA, torch.float32, engine)
    assert found.waits == 0
    assert 40 < found.launches <= 150
    assert GB / 10 < found.temporaries <= GB


@pytest.mark.parametrize("member", CLASSES)
def test_the_batched_backend_takes_the_largest_tensor_in_pieces_and_never_waits(member):
    options = {"member": member, "path": "fused", "average": True}
    small, large = (count({"matrix": (rows, 4096)}, torch.bfloat16, **options) for rows in (6144, 12288))
    assert large.waits == 0
    assert GB / 100 < large.temporaries <= min(1.01 * small.temporaries, GB)
