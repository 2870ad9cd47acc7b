"""The optimizer in a plain loop."""

import copy
import doctest
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.optim import emonavi
from tests.devices import on_each_device
from tests.optim import loop
from tests.tiny import weights


def test_the_docstring_example():
    assert doctest.testmod(emonavi) == (0, 4)


@on_each_device
def test_learns_with_no_rate(device):
    net, optimizer = loop.run(300, torch.float32, device)
    with optimizer.averaged():
        assert sum(loop.loss_at(net, 1000 + step).item() for step in range(20)) / 20 < 0.2  # 0.09 is noise, from 5


@given(exponent=st.integers(-40, 40))
def test_the_scale_of_the_loss_changes_nothing(exponent):
    options = {"eps": 1e-100, "max_grad_norm": None}
    (plain, one), (scaled, other) = loop.run(25, **options), loop.run(25, scale=1.7**exponent, **options)
    torch.testing.assert_close(weights(scaled), weights(plain), rtol=1e-7, atol=1e-9)
    assert other.telemetry()["step_size"] == pytest.approx(one.telemetry()["step_size"], rel=1e-7)


def test_a_closure_equals_observe():
    net = loop.network()
    optimizer = EmoNavi(net.parameters())
    for step in range(10):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loop.loss_at(net, step)
            loss.backward()
            return loss

        assert optimizer.step(closure).item() > 0
    assert torch.equal(weights(net), weights(loop.run(10)[0]))


def test_clipping_by_the_caller_too_does_not_clip_twice():
    net = loop.network()
    optimizer = EmoNavi(net.parameters(), max_grad_norm=0.1)
    for step in range(10):
        optimizer.zero_grad()
        loss = loop.loss_at(net, step)
        loss.backward()
        optimizer.observe(loss)
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1) > 0.1
        optimizer.step()
    torch.testing.assert_close(weights(net), weights(loop.run(10, max_grad_norm=0.1)[0]), rtol=0, atol=1e-5)


@on_each_device
@pytest.mark.parametrize("unscale", [True, False])
def test_under_a_grad_scaler(unscale, device):
    net = loop.network(torch.float32, device)
    optimizer, scaler = EmoNavi(net.parameters()), torch.amp.GradScaler(device, init_scale=1024)
    with pytest.warns(UserWarning, match="overflowed"):
        for step in (0, 1, 2, None, 3, 4, 5):
            net.zero_grad()
            loss = loop.loss_at(net, step or 0)
            scaler.scale(loss).backward()
            if step is None:
                net[0].bias.grad[0] = math.inf
            if unscale:
                scaler.unscale_(optimizer)
            optimizer.observe(loss)
            scaler.step(optimizer)
            scaler.update()
    expected_net, expected = loop.run(6, torch.float32, device)
    torch.testing.assert_close(weights(net), weights(expected_net))
    assert optimizer.telemetry() == pytest.approx({**expected.telemetry(), "skipped": 1}, rel=1e-4)


def test_no_loss_is_an_error_with_the_automatic_rate():
    net, optimizer = loop.run(2)
    loop.loss_at(net, 2).backward()
    with pytest.raises(RuntimeError, match=r"observe\(loss\)"):
        optimizer.step()


def test_no_loss_at_a_fixed_rate_warns_once_and_leaves_the_signal():
    net, optimizer = loop.run(5, lr=0.01)
    before, start = optimizer.telemetry(), weights(net)
    with pytest.warns(UserWarning, match=r"observe\(loss\)") as caught:
        optimizer.step()
        optimizer.step()
    assert len(caught) == 1
    assert optimizer.telemetry() == {**before, "sigma": 0, "gain": 1, "step_size": 0.01}
    assert not torch.equal(weights(net), start)


def test_misplaced_calls_of_observe_are_errors():
    net = loop.network()
    optimizer = EmoNavi(net.parameters())
    with pytest.raises(RuntimeError, match="No parameter has a gradient"):
        optimizer.observe(1.0)
    loop.loss_at(net, 0).backward()
    with pytest.raises(ValueError, match="one loss"):
        optimizer.observe(torch.ones(2))
    with optimizer.averaged(), pytest.raises(RuntimeError, match="averaged weights"):
        optimizer.observe(1.0)
    optimizer.observe(1.0)
    with pytest.raises(RuntimeError, match="twice"):
        optimizer.observe(1.0)


@on_each_device
@pytest.mark.parametrize("options", [{}, {"preset": "paper", "use_shadow": True}])
@pytest.mark.parametrize(("loss", "grad"), [(math.nan, 1), (math.inf, 1), (1, math.nan), (1, -math.inf), (0, 0)])
def test_a_bad_step_changes_nothing(loss, grad, options, device):
    net, optimizer = loop.run(4, device=device, **options)
    for param in net.parameters():
        param.grad.fill_(grad)
    with pytest.warns(UserWarning, match="left out a step"):
        optimizer.observe(loss)
        optimizer.step()
        if device != "cpu":  # which reports a step only when asked, or at the next
            optimizer.catch_up()
    assert optimizer.telemetry()["step_size"] == 0
    loop.train(net, optimizer, range(4, 8))
    expected_net, expected = loop.run(8, device=device, **options)
    assert torch.equal(weights(net), weights(expected_net))
    assert optimizer.telemetry() == {**expected.telemetry(), "skipped": 1}


@pytest.mark.parametrize(("options", "rate"), [({}, 5e-5), ({"fallback_lr": 1e-3}, 1e-3), ({"lr": 0.01}, 0.01)])
def test_a_negative_loss_falls_back_for_good(options, rate):
    net, optimizer = loop.run(3, **options)
    with pytest.warns(UserWarning, match="negative loss"):
        loop.train(net, optimizer, 1, scale=-1)
    loop.train(net, optimizer, 3)
    assert (optimizer.telemetry()["step_size"], optimizer.telemetry()["gain"]) == (rate, 1)


def test_groups_have_their_own_options_and_may_be_empty_or_unused():
    found, fixed, decayed, unused = (torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(4))
    groups = [
        {"params": [found, unused]},
        {"params": []},
        {"params": [fixed], "lr": 0.25},
        {"params": [decayed], "lr": 0.25, "weight_decay": 0.4, "eps": 1.0},
    ]
    optimizer = EmoNavi(groups, max_grad_norm=None)
    loss = found.sum() + fixed.sum() + decayed.sum()
    loss.backward()
    optimizer.observe(loss)
    optimizer.step()
    moved = [1 - tensor[0].item() for tensor in (found, fixed, decayed, unused)]
    assert moved == pytest.approx([optimizer.telemetry()["step_size"], 0.25, 0.1 + 0.125, 0])
    assert moved[0] > 0
    assert unused not in optimizer.state


def test_a_group_added_later_starts_with_its_own_bias_correction():
    net, optimizer = loop.run(30, max_grad_norm=None, average=False)
    late = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer.add_param_group({"params": late})
    late.grad = torch.ones_like(late)
    optimizer.observe(loop.loss_at(net, 30))
    optimizer.step()
    assert late[0].item() == pytest.approx(-optimizer.telemetry()["step_size"])


def test_a_scheduler_multiplies_the_automatic_rate():
    net = loop.network()
    optimizer = EmoNavi(net.parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.25)
    loop.train(net, optimizer, 1)
    assert optimizer.telemetry()["base_lr"] == pytest.approx(loop.run(1)[1].telemetry()["base_lr"] / 4)


def test_the_average_is_a_running_mean_even_while_a_weight_gets_no_gradient():
    busy, idle = (torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer, mean = EmoNavi([busy, idle], lr=0.1), 0.0
    for step in range(1, 12):
        busy.grad, idle.grad = torch.ones_like(busy), torch.ones_like(idle) if step < 5 else None
        optimizer.observe(1.0)
        optimizer.step()
        mean += 9 / (step + 8) * (idle.item() - mean)
    with optimizer.averaged():
        assert idle.item() == pytest.approx(mean, rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_looking_at_the_average_changes_nothing(dtype, monkeypatch):
    monkeypatch.setattr("hf_emonavi.optim.state.SWAP_SIZE", 12)
    net, optimizer = loop.run(20, dtype)
    live = weights(net)
    with pytest.raises(KeyError), optimizer.averaged():
        with optimizer.averaged():
            mean = weights(net)
        assert torch.equal(weights(net), mean)
        raise KeyError
    assert not torch.equal(mean, live)
    loop.train(net, optimizer, range(20, 25))
    assert torch.equal(weights(net), weights(loop.run(25, dtype)[0]))


def test_a_restart_keeps_only_the_moments_and_begins_at_the_average():
    net, optimizer = loop.run(20)
    with optimizer.averaged():
        mean = weights(net)
    moments = [copy.deepcopy(state["exp_avg_sq"]) for state in optimizer.state.values()]
    optimizer.restart()
    assert torch.equal(weights(net), mean)
    torch.testing.assert_close([state["exp_avg_sq"] for state in optimizer.state.values()], moments, rtol=0, atol=0)
    loop.train(net, optimizer, [0], scale=100)
    assert optimizer.telemetry()["sigma"] == 0
    live = weights(net)
    with optimizer.averaged():
        torch.testing.assert_close(weights(net), live)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"lr": math.nan}, "lr must be"),
        ({"betas": (0.9, 1)}, r"\[0, 1\)"),
        ({"eps": 0}, "above 0"),
        ({"average": "no"}, "True or False"),
        ({"alpha": True}, "alpha must be"),
        ({"preset": "papers"}, "'default' or 'paper'"),
        ({"wieght_decay": 0}, "Did you mean 'weight_decay'"),
        ({"learning_rate": 1}, "Did you mean 'lr'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        EmoNavi(loop.network().parameters(), **options)


def test_a_group_cannot_set_what_the_whole_optimizer_shares():
    with pytest.raises(ValueError, match="alpha applies to the whole optimizer"):
        EmoNavi([{"params": loop.network().parameters(), "alpha": 3}])


def test_sparse_gradients_are_refused():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="sparse"):
        EmoNavi(table.parameters()).observe(1.0)
