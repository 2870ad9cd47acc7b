"""16-bit weights."""

import pytest
import torch

from hf_emonavi import EmoNavi
from tests.devices import on_each_device

each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def descend(dtype, device, steps, grad=1.0, **options):
    weight = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    optimizer = EmoNavi([weight], **options)
    for _ in range(steps):
        weight.grad = torch.full_like(weight, grad)
        optimizer.observe(1.0)
        optimizer.step()
    return weight, optimizer


@on_each_device
@each_narrow_dtype
@pytest.mark.parametrize("grad", [1.0, 2**-16])  # the square of the second is 0 in fp16
def test_small_updates_reach_the_weight_the_moments_and_the_average(dtype, grad, device):
    narrow, optimizer = descend(dtype, device, 1000, grad, lr=1e-4)
    wide, expected = descend(torch.float32, device, 1000, grad, lr=1e-4)
    assert wide.item() == pytest.approx(0.9, abs=1e-3)
    assert torch.equal(narrow, wide.to(dtype))
    for moment in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(optimizer.state[narrow][moment], expected.state[wide][moment])
    with optimizer.averaged(), expected.averaged():
        assert wide.item() == pytest.approx(0.91, abs=1e-3)
        assert torch.equal(narrow, wide.to(dtype))


@each_narrow_dtype
@pytest.mark.parametrize("look_first", [False, True])
def test_a_weight_written_by_other_code_is_respected(dtype, look_first):
    weight, optimizer = descend(dtype, "cpu", 3, lr=1e-4)
    weight.data.fill_(8)
    if look_first:
        with optimizer.averaged():
            pass
    optimizer.observe(1.0)
    optimizer.step()
    assert weight.item() == 8
