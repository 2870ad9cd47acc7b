"""The fused path against the reference, and the reference against torch's AdamW."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.optim import fused
from tests.devices import on_each_device
from tests.optim import loop
from tests.tiny import weights

shapes = st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=5)
options = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([None, 0.0, 0.03]),
        "weight_decay": st.sampled_from([0.0, 0.3]),
        "max_grad_norm": st.sampled_from([None, 0.5]),
        "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
        "average": st.booleans(),
        "bias_correction": st.booleans(),
    }
)


def run(shapes, dtypes, device, transposed, **options):
    torch.manual_seed(0)
    params = [torch.randn(shape).to(device, dtypes[i % len(dtypes)]) for i, shape in enumerate(shapes)]
    params = [(p.mT if transposed and p.ndim > 1 else p).requires_grad_() for p in params]
    optimizer = EmoNavi(params, **options)
    for step in range(8):
        for index, param in enumerate(params):
            param.grad = None if index and (index + step) % 4 == 0 else torch.randn(param.shape).to(param)
        optimizer.observe(2 / (1 + step))
        optimizer.step()
    tensors = [{"master": param.detach(), **optimizer.state[param]} for param in params]
    return tensors, optimizer.telemetry()


@on_each_device
@pytest.mark.parametrize(
    ("dtypes", "tolerance"),
    [([torch.float64], 1e-11), ([torch.float32], 1e-4), ([torch.bfloat16, torch.float32, torch.float16], 1e-4)],
)
@given(shapes=shapes, options=options, transposed=st.booleans(), batch=st.sampled_from([5, 64, 2**18]))
def test_fused_equals_reference(dtypes, tolerance, device, shapes, options, transposed, batch):
    expected, expected_telemetry = run(shapes, dtypes, device, transposed, fused=False, **options)
    with mock.patch.dict(fused.BATCH_SIZE, {device: batch}):
        actual, telemetry = run(shapes, dtypes, device, transposed, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert telemetry == pytest.approx(expected_telemetry, rel=tolerance)


@on_each_device
def test_the_default_path_is_the_fused_one(device):
    with mock.patch.object(fused, "update", wraps=fused.update) as update:
        loop.run(2, torch.float32, device)
    assert update.call_count == 2


def test_with_no_emotion_a_fixed_rate_is_clipped_adamw():
    ours, _ = loop.run(30, lr=0.01, alpha=0, weight_decay=0.1, betas=(0.8, 0.9), max_grad_norm=0.7, fused=False)
    theirs = loop.network()
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.01, weight_decay=0.1, betas=(0.8, 0.9))
    for step in range(30):
        optimizer.zero_grad()
        loop.loss_at(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.7)
        optimizer.step()
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-12)


@pytest.mark.parametrize("path", [True, False])
def test_the_sums_are_those_of_the_gradient_before_clipping(path):
    net, optimizer = loop.run(10, fused=path, max_grad_norm=0.01)
    with optimizer.averaged():
        mean = weights(net)
    optimizer.zero_grad()
    loop.loss_at(net, 10).backward()
    g = torch.cat([param.grad.flatten() for param in net.parameters()])
    optimizer.observe(1.0)
    sums = optimizer.observed.sums
    expected = [g.abs().sum(), g.norm(), g @ (weights(net) - mean)]
    assert [sums.l1, sums.l2, sums.slope] == pytest.approx([value.item() for value in expected], rel=1e-10)
