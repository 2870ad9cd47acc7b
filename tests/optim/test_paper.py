"""preset="paper" against the published rules. fixtures/golden.json names the source of each case."""

import json
from pathlib import Path

import pytest
import torch

from hf_emonavi import EmoNavi
from hf_emonavi.optim import CLASSES
from tests.devices import each_path, on_each_device

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures" / "golden.json").read_text())
CASES = GOLDEN["cases"]


@on_each_device
@each_path
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_golden(case, path, device):
    def tensors(values):
        return [torch.tensor(value, dtype=torch.float64, device=device) for value in values]

    inputs = GOLDEN["inputs"]
    params = [tensor.requires_grad_() for tensor in tensors(inputs["params"])]
    optimizer = CLASSES[case["member"]](params, preset="paper", path=path, **case["hyperparameters"])
    for step, (loss, grads) in enumerate(zip(inputs["losses"], inputs["grads"], strict=True), 1):
        for param, grad in zip(params, tensors(grads), strict=True):
            param.grad = grad
        optimizer.observe(loss)
        optimizer.step()
        assert optimizer.telemetry()["sigma"] == pytest.approx(case["sigma"][step - 1], abs=GOLDEN["atol"])
        if str(step) in case["weights"]:
            torch.testing.assert_close(params, tensors(case["weights"][str(step)]), rtol=0, atol=GOLDEN["atol"])


def feed(optimizer, losses):
    (weight,) = optimizer.param_groups[0]["params"]
    for loss in losses:
        weight.grad = torch.ones_like(weight)
        optimizer.observe(loss)
        optimizer.step()


def test_a_constant_loss_raises_the_stop_signal_on_step_32():
    optimizer = EmoNavi([torch.ones(1, requires_grad=True)], preset="paper")
    feed(optimizer, [1.0] * 31)
    assert not optimizer.should_stop
    feed(optimizer, [1.0])
    assert optimizer.should_stop
    feed(optimizer, [9.0])
    assert optimizer.should_stop


@each_path
def test_a_gain_of_zero_warns_and_still_decays(path):
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = EmoNavi([weight], preset="paper", lr=0.1, weight_decay=0.1, path=path)
    feed(optimizer, [100.0])
    before = weight.item()
    with pytest.warns(UserWarning, match="stalled"):
        feed(optimizer, [1.0] * 32)
    assert optimizer.telemetry()["gain"] == 0
    assert weight.item() == pytest.approx(before * 0.99**32, rel=1e-12)


def test_the_published_signal_reads_negative_losses():
    optimizer = EmoNavi([torch.ones(1, requires_grad=True)], preset="paper")
    feed(optimizer, [-1.0, -1.1])
    assert optimizer.telemetry()["sigma"] == pytest.approx(-0.143992, abs=1e-6)
