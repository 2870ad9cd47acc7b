"""Saving and loading the optimizer."""

import copy
import itertools
import json

import pytest
import torch

from hf_emonavi import EmoNavi
from tests.devices import on_each_device
from tests.optim import loop
from tests.optim.loop import saved
from tests.tiny import weights


def loaded(states, dtype, device="cpu", **options):
    net = loop.network(dtype, device)
    optimizer = EmoNavi(net.parameters(), **options)
    net.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    return net, optimizer


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("while_averaged", [False, True])
@pytest.mark.parametrize("options", [{}, {"preset": "paper", "use_shadow": True}])
def test_resume_is_exact(options, while_averaged, dtype, device):
    net, optimizer = loop.run(10, dtype, device, **options)
    if while_averaged:
        optimizer.eval()
    net, optimizer = loaded(saved(net, optimizer), dtype, device)  # the options come from the state
    loop.train(net, optimizer, range(10, 20))
    expected_net, expected = loop.run(20, dtype, device, **options)
    assert torch.equal(weights(net), weights(expected_net))
    loop.assert_same_state(optimizer, expected)


@pytest.mark.parametrize("while_averaged", [False, True])
@pytest.mark.parametrize(("first", "then"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_state_moves_between_precisions(first, then, while_averaged):
    net, optimizer = loop.run(40, first)
    live = weights(net)
    with optimizer.averaged():
        mean = weights(net)
    if while_averaged:
        optimizer.eval()
    net, optimizer = loaded(saved(net, optimizer), then)
    assert torch.equal(weights(net).bfloat16(), live.bfloat16())
    with optimizer.averaged():
        assert torch.equal(weights(net).bfloat16(), mean.bfloat16())
    assert torch.equal(weights(net).bfloat16(), live.bfloat16())


@pytest.mark.parametrize(("first", "then"), [*itertools.permutations(["auto", "fused", "reference"], 2)])
def test_state_moves_between_paths(first, then):
    net, optimizer = loaded(saved(*loop.run(10, torch.float32, path=first)), torch.float32, path=then)
    loop.train(net, optimizer, range(10, 20))
    assert optimizer.options.path == then
    torch.testing.assert_close(weights(net), weights(loop.run(20, torch.float32)[0]), rtol=0, atol=1e-5)


def test_a_deep_copy_trains_on():
    net, optimizer = copy.deepcopy(loop.run(5))
    loop.train(net, optimizer, range(5, 10))
    loop.assert_same_state(optimizer, loop.run(10)[1])


def test_a_newer_format_is_refused_by_name_and_changes_nothing():
    _, optimizer = loop.run(3)
    state = loop.run(5)[1].state_dict()
    state["param_groups"][0]["emonavi"] = json.dumps({"format": 99})
    with pytest.raises(ValueError, match="format 99"):
        optimizer.load_state_dict(state)
    loop.assert_same_state(optimizer, loop.run(3)[1])


def test_the_state_of_another_optimizer_or_model_is_refused():
    net, optimizer = loop.run(1)
    with pytest.raises(ValueError, match="not saved by EmoNAVI"):
        optimizer.load_state_dict(torch.optim.AdamW(net.parameters()).state_dict())
    with pytest.raises(ValueError, match="another model"):
        EmoNavi([torch.ones(9, requires_grad=True) for _ in range(4)]).load_state_dict(optimizer.state_dict())
