"""On a GPU the host does not wait for a step's numbers, and the result is the reference's all the same."""

import contextlib
import copy
import logging
import math
import weakref
from unittest import mock

import pytest
import torch

from hf_emonavi import EmoNavi
from hf_emonavi.optim import CLASSES
from hf_emonavi.optim.backends import gpu
from tests.devices import needs_cuda, on_gpu, refusing_waits

pytestmark = pytest.mark.filterwarnings("ignore:EmoNAVI", "ignore::RuntimeWarning")
CALM = [2.0 + 0.1 * (-1) ** step - 0.02 * step for step in range(6)]


def made(path, device, cls=EmoNavi, dtype=torch.float32, **options):
    torch.manual_seed(0)
    shapes = {"body": (9, 5), "x.lora_A": (2, 8), "x.lora_B": (8, 2), "head": (8,)}
    *body, head = ((name, torch.randn(shape).to(device, dtype).requires_grad_()) for name, shape in shapes.items())
    return cls([{"params": body}, {"params": [head], "head": True}], path=path, **options)


def params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def feed(optimizer, steps, between=lambda: None, around=contextlib.nullcontext):
    """Each step is a loss, or a loss and a factor on its gradient."""
    for step in steps:
        loss, factor = step if isinstance(step, tuple) else (step, 1.0)
        for param in params(optimizer):
            param.grad = (factor * torch.randn(param.shape)).to(param)
        loss = torch.tensor(loss).to(param)
        with around():
            optimizer.observe(loss)
            between()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.98  # as a scheduler does, before the controller has heard of the step


def assert_alike(ours, reference):
    close = {"rtol": 1e-3, "atol": 1e-5, "check_device": False}
    torch.testing.assert_close(ours.state_dict()["state"], reference.state_dict()["state"], **close)
    torch.testing.assert_close(params(ours), params(reference), rtol=1e-5, atol=1e-5, check_device=False)
    assert ours.telemetry() == pytest.approx(reference.telemetry(), rel=1e-3)
    assert ours.control.skips == reference.control.skips


@on_gpu
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([*CALM, 5.0, 1e4, 2.0], {}),
        ([math.nan, *CALM[:3], math.nan, (2.0, math.inf), (0.0, 0.0), 0.0, 2.0, math.inf], {"weight_decay": 0.5}),
        ([*CALM[:3], -1.0, 9.0, (0.0, 0.0)], {"weight_decay": 0.5, "fallback_lr": 0.01}),
        ([-1.0, 2.0, (0.0, 0.0)], {"signed_loss": True, "fallback_lr": 0.01}),
        ([*CALM[:3], (50.0, 1e-3), 2.0], {"lr": 0.01, "direction": "matrix", "max_grad_norm": None, "average": False}),
    ],
    ids=["outliers", "flaws", "turns-negative", "signed", "fixed-rate"],
)
@pytest.mark.parametrize(("path", "taken"), [("auto", "triton"), ("fused", "fused")])
def test_the_device_decides_as_the_controller_does_with_no_wait(steps, options, path, taken, device):
    reference = made("reference", "cpu", **options)
    feed(reference, steps)
    ours = made(path, device, **options)
    assert ours.paths() == [taken]
    feed(ours, steps, around=refusing_waits)
    assert_alike(ours, reference)


@on_gpu
@pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)
@pytest.mark.parametrize(("path", "dtype"), [("auto", torch.bfloat16), ("fused", torch.float16), ("reference", None)])
def test_a_vetoed_step_changes_no_bit_of_any_member(cls, path, dtype, device):
    optimizer = made(path, device, cls, dtype, weight_decay=0.5, average=True)
    feed(optimizer, CALM[:2])
    before = [{"weight": param.detach(), **optimizer.state[param]} for param in params(optimizer)]
    before = [{key: x.cpu().clone() if torch.is_tensor(x) else x for key, x in held.items()} for held in before]
    feed(optimizer, [math.nan, (2.0, math.inf), (2.0, math.nan)], around=refusing_waits)
    assert optimizer.control.skips.total == 3
    after = [{"weight": param.detach(), **optimizer.state[param]} for param in params(optimizer)]
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_device=False)


@on_gpu
def test_rate_scales_count_and_a_caller_who_clips_is_not_clipped_twice(device):
    both = []
    for path in ("auto", "reference"):
        both.append(optimizer := made(path, device))
        optimizer.scales = (4.0, 0.5)
        feed(optimizer, CALM[:3])
        feed(optimizer, CALM[3:], lambda: torch.nn.utils.clip_grad_norm_(params(both[-1]), 0.5))
    assert_alike(*both)


@on_gpu
def test_a_step_is_heard_of_when_the_next_begins_and_keeps_no_gradient(device):
    optimizer, gradients = made("auto", device), []
    feed(optimizer, CALM[:3], lambda: gradients.extend(weakref.ref(param.grad) for param in params(optimizer)))
    assert not any(gradient() is not None for gradient in gradients)
    assert optimizer.known.steps == 2
    assert copy.copy(optimizer).known.steps == optimizer.control.steps == 3


@on_gpu
def test_a_tensor_of_an_odd_size_leaves_the_others_their_whole_vectors(device):
    weights = [torch.ones(size, device=device, requires_grad=True) for size in (4096, 7, 64)]
    optimizer = EmoNavi(weights)
    optimizer.paths()
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with mock.patch.object(gpu, "_chunks", wraps=gpu._chunks) as chunks:
        optimizer.step(lambda: 1.0)
    assert [call.args[0] for call in chunks.call_args_list] == [(4096, 0, 64), (0, 7, 0)] * 2


def wrong_rate(stock):
    return lambda name, block, columns, results, *rest: stock(
        name, block, columns, results, *(1.5 * x if at == 7 else x for at, x in enumerate(rest))
    )


@on_gpu
@pytest.mark.parametrize("fault", ["no compiler", "wrong numbers", "another process"])
def test_kernels_that_fail_their_check_give_way_with_one_line(device, fault, caplog):
    faults = {
        "no compiler": mock.patch.object(gpu, "_kernel", side_effect=RuntimeError("Failed to find\nC compiler")),
        "wrong numbers": mock.patch.object(gpu, "_launch", wrong_rate(gpu._launch)),
        "another process": mock.patch.object(gpu.engine, "average_over_processes", lambda failures: failures.add_(0.5)),
    }
    with mock.patch.object(gpu, "_trusted", {}), caplog.at_level(logging.WARNING, "hf_emonavi"):
        ours = made("auto", device)
        with faults[fault]:
            gpu.agree([params(ours)[0].device])
        feed(ours, CALM)
        assert ours.paths() == ["fused"]
    (line,) = caplog.messages
    assert "failed their check" in line and "\n" not in line
    feed(reference := made("reference", "cpu"), CALM)
    assert_alike(ours, reference)


@pytest.mark.gpu
@needs_cuda
def test_a_step_returns_while_the_gpu_is_still_busy_with_earlier_work():
    optimizer, slept = made("auto", "cuda"), []
    feed(optimizer, CALM)

    @contextlib.contextmanager
    def busy():
        torch.cuda._sleep(2 * 10**9)
        slept.append(torch.cuda.current_stream().record_event())
        yield

    feed(optimizer, [2.0], around=busy)
    assert not slept[0].query()
