"""On the Triton path the host does not wait for a step's numbers, and the result is the reference's all the same."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch

from hf_emonavi import EmoNavi
from hf_emonavi.optim import gpu, queued
from hf_emonavi.trainer import find_optimizer
from tests import tiny
from tests.devices import needs_gpu, on_triton

pytestmark = pytest.mark.filterwarnings("ignore:EmoNAVI", "ignore::RuntimeWarning")
CALM = [2.0 + 0.1 * (-1) ** step - 0.02 * step for step in range(12)]


def made(path, device, **options):
    torch.manual_seed(0)
    body, head = (torch.randn(shape).to(device).requires_grad_() for shape in ((9, 5), (8,)))
    return EmoNavi([{"params": [body]}, {"params": [head], "head": True}], path=path, **options)


def params(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


def feed(optimizer, steps, between=lambda: None):
    """Each step is a loss, or a loss and a factor on its gradient."""
    for step in steps:
        loss, factor = step if isinstance(step, tuple) else (step, 1.0)
        optimizer.zero_grad()
        for param in params(optimizer):
            param.grad = (factor * torch.randn(param.shape)).to(param)
        optimizer.observe(torch.tensor(loss).to(param))
        between()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.98  # as a scheduler does, before the controller has heard of the step


def assert_alike(ours, reference):
    torch.testing.assert_close(ours.state_dict()["state"], reference.state_dict()["state"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(params(ours), params(reference), rtol=1e-5, atol=1e-6)
    assert ours.telemetry() == pytest.approx(reference.telemetry(), rel=1e-4)
    assert ours.control.skips == reference.control.skips


@on_triton
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([*CALM, 5.0, 1e4, 2.0], {}),
        ([*CALM[:4], math.nan, (2.0, math.inf), (0.0, 0.0), 0.0, 2.0, math.inf], {"weight_decay": 0.5}),
        ([*CALM[:4], -1.0, 9.0, (0.0, 0.0)], {"weight_decay": 0.5, "fallback_lr": 0.01}),
        ([-1.0, 2.0, (0.0, 0.0)], {"signed_loss": True, "fallback_lr": 0.01}),
        ([*CALM[:3], (50.0, 1e-3), 2.0], {"lr": 0.01, "alpha": 3, "max_grad_norm": None, "average": False}),
    ],
    ids=["outliers", "flaws", "turns-negative", "signed", "fixed-rate"],
)
def test_the_device_decides_as_the_controller_does(steps, options, device):
    reference = made("reference", device, **options)
    feed(reference, steps)
    ours = made("triton", device, **options)
    with mock.patch.object(queued, "apply", wraps=queued.apply) as apply:
        feed(ours, steps)
    assert apply.call_count >= len(steps) - 1
    assert_alike(copy.deepcopy(ours), reference)
    assert_alike(ours, reference)


@on_triton
def test_paces_count_on_the_device_too(device):
    both = []
    for path in ("triton", "reference"):
        both.append(optimizer := made(path, device))
        optimizer.paces = (4.0, 1.0)
        feed(optimizer, CALM)
    assert_alike(*both)


@on_triton
def test_a_caller_who_clips_after_observing_is_not_clipped_twice(device):
    both = []
    for path in ("triton", "reference"):
        both.append(optimizer := made(path, device))
        feed(optimizer, CALM[:4], lambda: torch.nn.utils.clip_grad_norm_(params(both[-1]), 0.5))
    assert_alike(*both)


@on_triton
def test_a_step_is_read_back_only_when_the_next_begins_and_keeps_no_gradient(device):
    optimizer = made("triton", device)
    feed(optimizer, CALM[:1])
    with (
        mock.patch.object(queued.Step, "wait", autospec=True, side_effect=queued.Step.wait) as wait,
        mock.patch.object(queued.Reading, "wait", side_effect=AssertionError("this waits")),
        mock.patch.object(gpu, "measure", side_effect=AssertionError("this waits")),
    ):
        feed(optimizer, CALM[1:4])
        gradient = weakref.ref(params(optimizer)[0].grad)
        optimizer.zero_grad()
        assert (wait.call_count, gradient()) == (2, None)
        assert (optimizer.control.steps, wait.call_count) == (4, 3)


@on_triton
def test_trainer_queues_its_steps_too(tmp_path, device):
    runs = [
        tiny.trainer(tmp_path / path, max_steps=4, optim_args=f"path={path}", use_cpu=device == "cpu")
        for path in ("triton", "reference")
    ]
    with mock.patch.object(queued, "apply", wraps=queued.apply) as apply:
        for run in runs:
            run.train()
    assert apply.call_count == 3
    torch.testing.assert_close(*(tiny.weights(run.model) for run in runs), rtol=0, atol=1e-5)
    assert find_optimizer(runs[0]).telemetry() == pytest.approx(find_optimizer(runs[1]).telemetry(), rel=1e-4)
    norms = [[entry["grad_norm"] for entry in run.state.log_history if "grad_norm" in entry] for run in runs]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) != []


@pytest.mark.gpu
@needs_gpu
def test_a_step_returns_while_the_gpu_is_still_busy_with_earlier_work():
    optimizer, loss = made("triton", "cuda"), torch.tensor(2.0, device="cuda")
    feed(optimizer, CALM)
    optimizer.telemetry()
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    optimizer.observe(loss)
    optimizer.step()
    assert not slept.query()
