"""The matrix direction for LoRA's factors, and going back."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.optim import matrix
from tests.optim import loop
from tests.tiny import weights


def factors(rank=3, width=7, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"x.lora_A.default.weight": (rank, width), "x.lora_B.default.weight": (width + 1, rank), "x.bias": (5,)}
    shapes |= {"y.lora_A.default.weight": (rank, width), "y.lora_embedding_A.default": (rank, width)}
    return {name: torch.randn(shape).to(dtype).requires_grad_() for name, shape in shapes.items()}


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            param.grad = torch.randn(param.shape).to(param) * torch.rand(param.shape[-1]).to(param)
        optimizer.observe(2 / (1 + step))
        optimizer.step()
    return optimizer


def direction(g, eps):
    count, _, width = g.shape
    zeros = torch.zeros(g.numel()), torch.zeros(count * width)
    (found,) = matrix.direction(g.flatten().clone(), *zeros, {(g.shape[1:], 0): count}, eps)
    (turned,) = matrix.direction(g.mT.flatten().clone(), *(0 * x for x in zeros), {(g.mT.shape[1:], 1): count}, eps)
    torch.testing.assert_close(turned.mT, found, rtol=0.02, atol=0.02)
    return found


@given(rank=st.integers(1, 20), width=st.integers(1, 300), true_rank=st.integers(1, 20), exponent=st.integers(-12, 6))
def test_the_direction_is_that_of_an_eigendecomposition(rank, width, true_rank, exponent):
    torch.manual_seed(rank)
    g = torch.randn(2, rank, true_rank) @ torch.randn(2, true_rank, width) * torch.rand(width) * 10.0**exponent
    found = direction(g, 1e-30)
    squares = g.double().square().mean(1, keepdim=True)
    scale = (squares / squares.mean(2, keepdim=True) + matrix.COLUMN_DAMPING) ** -matrix.COLUMN_POWER
    left, values, right = torch.linalg.svd(g * scale, full_matrices=False)
    values = values / (values.square() + matrix.POLAR_DAMPING * values.square().sum(1, keepdim=True)).sqrt()
    expected = left * values[:, None] @ right * scale
    expected *= matrix.SIZE / expected.square().mean((1, 2), keepdim=True).sqrt()
    torch.testing.assert_close(found.double(), expected, rtol=0.02, atol=0.02)


def test_a_gradient_of_zero_makes_no_step():
    assert not direction(torch.zeros(2, 3, 5), 1e-8).any()


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, True),
        ({"direction": "adam"}, False),
        ({"lr": 0.01}, False),
        ({"lr": 0.01, "direction": "matrix"}, True),
        ({"signed_loss": True}, False),
        ({"preset": "paper"}, False),
    ],
)
def test_which_tensors_take_it(options, used):
    named = factors()
    optimizer = train(EmoNavi(named.items(), **options), [0])
    assert ["column_sq" in optimizer.state[param] for param in named.values()] == [used, used, False, used, False]
    assert all(len(state.keys() & {"column_sq", "exp_avg_sq"}) == 1 for state in optimizer.state.values())


def test_marked_groups_equal_names():
    a, b, *_ = factors().values()
    train(EmoNavi([{"params": [a], "lora": "A"}, {"params": [b], "lora": "B"}]), range(5))
    named = list(factors().items())[:2]
    train(EmoNavi(named), range(5))
    torch.testing.assert_close([a, b], [param for _, param in named], rtol=0, atol=0)


@pytest.mark.parametrize(("rank", "width"), [(1, 6), (3, 7), (9, 4)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_stacks_equal_the_reference_and_resume_exactly(rank, width, dtype, tolerance):
    options = {"lr": 0.05, "direction": "matrix", "weight_decay": 0.1}
    whole, reference, resumed = (factors(rank, width, dtype) for _ in range(3))
    train(EmoNavi(whole.items(), **options), range(6))
    with mock.patch("hf_emonavi.optim.backends.factors.CPU_BATCH", 0):  # one factor at a time
        train(EmoNavi(reference.items(), path="reference", **options), range(6))
    torch.testing.assert_close(whole, reference, rtol=tolerance, atol=tolerance)
    optimizer = EmoNavi(resumed.values())
    optimizer.load_state_dict(train(EmoNavi(resumed.items(), **options), range(3)).state_dict())
    train(optimizer, range(3, 6))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("while_averaged", [False, True])
def test_going_back_to_the_average_and_to_a_snapshot(while_averaged):
    net, optimizer = loop.run(10, betas=(0.9, 0.999))
    snapshot = optimizer.snapshot()
    for target in (None, snapshot):
        loop.train(net, optimizer, range(10, 15))
        expected = torch.cat([tensor.flatten() for tensor in target or optimizer.snapshot()])
        if while_averaged:
            optimizer.eval()
        optimizer.rewind(target)
        for show in (optimizer.eval, optimizer.train):
            show()
            assert torch.equal(weights(net), expected)
        assert all(state["exp_avg_sq"].any() and not state["exp_avg"].any() for state in optimizer.state.values())
    with pytest.raises(ValueError, match="other parameters"):
        optimizer.rewind(snapshot[1:])


def test_a_first_beta_of_zero_keeps_no_first_moment():
    _, optimizer = loop.run(3, torch.float32, betas=(0, 0.99))
    assert all(state.keys() == {"step", "exp_avg_sq", "average"} for state in optimizer.state.values())
