"""16-bit weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.optim import rounding
from tests.devices import each_path, on_each_device

each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def descend(dtype, device, steps, grad=1.0, **options):
    weight = torch.ones(500, dtype=dtype, device=device, requires_grad=True)
    optimizer = EmoNavi([weight], max_grad_norm=None, betas=(0.9, 0.999), **options)
    for _ in range(steps):
        weight.grad = torch.full_like(weight, grad)
        optimizer.observe(1.0)
        optimizer.step()
    return {"weight": weight.detach(), **optimizer.state[weight]}


@on_each_device
@each_path
@each_narrow_dtype
@pytest.mark.parametrize("grad", [1.0, 2**-16])  # the square of the second is 0 in fp16
def test_small_updates_reach_every_weight_moment_and_average(dtype, grad, path, device):
    narrow, wide = (
        descend(dtype, device, 1000, grad, lr=1e-4, path=path),
        descend(torch.float32, device, 1000, grad, lr=1e-4),
    )
    assert (wide["weight"][0].item(), wide["average"][0].item()) == pytest.approx((0.9, 0.91), abs=1e-3)
    for name, start in {"weight": 1, "exp_avg": 0, "exp_avg_sq": 0, "average": 1}.items():
        share = (narrow[name].float() - start) / (wide[name] - start)  # of the way that float32 went
        assert share.mean().item() == pytest.approx(1, abs=0.01)
        assert (share - 1).abs().max() < 0.1


@each_narrow_dtype
def test_weight_gradient_moments_and_average_take_ten_bytes(dtype):
    tensors = descend(dtype, "cpu", 2)
    assert sum(value.nbytes for value in tensors.values() if torch.is_tensor(value)) + tensors["weight"].nbytes == 5000


@each_narrow_dtype
@given(value=st.floats(-6e4, 6e4, width=32), step=st.integers(1, 10**7), start=st.integers(0, 2**34))
def test_rounding_picks_a_neighbour_without_bias(dtype, value, step, start):
    values = torch.full((20_000,), value)
    results = torch.empty_like(values, dtype=dtype)
    rounding.Dither(step, values.device).write([results], values, "weight", start)
    low, high = results.min(), results.max()
    gap = (torch.nextafter(low, low.new_tensor(torch.inf)).double() - low.double()).item()
    assert high.double() - low.double() <= gap
    assert results.double().mean().item() == pytest.approx(value, abs=0.02 * gap, rel=0)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 16), (torch.bfloat16, 8)])
def test_by_default_all_that_is_held_takes_no_more_than_under_adamw(dtype, size):
    weight = torch.ones(100, dtype=dtype, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), EmoNavi([weight])
    optimizer.step(lambda: 1.0)
    held = (weight, weight.grad, *optimizer.state[weight].values())
    assert sum(value.nbytes for value in held if torch.is_tensor(value)) == 100 * size
