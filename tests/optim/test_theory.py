"""The paper's lemmas and theorems on the real optimizer. docs/reference/theory.md says what each test shows."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi

BOUND = 3.0  # G
RATE = 0.01
gradients = st.lists(st.lists(st.floats(-BOUND / 2, BOUND / 2), min_size=4, max_size=4), min_size=1, max_size=25)
presets = st.sampled_from(["paper", "default"])


def steps(grads, losses=None, start=0.0, **options):
    """Yields the optimizer, the weight's state and the weight's change after each step."""
    weight = torch.full((len(grads[0]),), start, dtype=torch.float64, requires_grad=True)
    paper = {"preset": "paper", "lr": RATE, "weight_decay": 0}
    optimizer = EmoNavi([weight], **(options if options.get("preset") == "default" else paper | options))
    for index, grad in enumerate(grads):
        before, weight.grad = weight.detach().clone(), torch.tensor(grad, dtype=torch.float64)
        optimizer.observe(1 + sum(grad) / 7 if losses is None else losses[index])
        optimizer.step()
        yield optimizer, optimizer.state[weight], weight.detach() - before


def lead(optimizer):
    """w − w̄, which bounds what momentum from the average has added to the last step."""
    ((weight, state),) = optimizer.state.items()
    return weight.detach() - state.get("average", weight.detach())


@given(grads=gradients, preset=presets)
def test_lemma_1_the_moments_are_bounded(grads, preset):
    for _, state, _ in steps(grads, preset=preset):
        assert ("exp_avg" not in state) if preset == "default" else state["exp_avg"].norm() <= BOUND
        assert state["exp_avg_sq"].max() <= BOUND**2


@given(grads=gradients, eps=st.sampled_from([1e-8, 1.0, 100.0]), preset=presets)
def test_lemma_2_the_step_is_bounded_without_decay_or_shadow(grads, eps, preset):
    for optimizer, _, change in steps(grads, eps=eps, preset=preset):
        own = optimizer.telemetry()["step_size"] * BOUND / eps
        assert change.norm() <= (own + lead(optimizer).norm()) * (1 + 1e-9) + 1e-18


def test_lemma_2_fails_with_either():
    assert next(steps([[0.0]], start=1.0, weight_decay=0.01))[2] != 0
    # The gradient is 0 throughout the last step, and without momentum nothing else could move the weight.
    *_, (_, _, change) = steps([[1.0], [1.0], [0.0]], [1, 2, 2], use_shadow=True, betas=(0, 0.999))
    assert change > 0


def coasting(dtype=torch.float64, multiplier=1.0, **options):
    """The last step's change, which has no gradient behind it, and the lead that w then has over w̄."""
    weight = torch.zeros(1, dtype=dtype, requires_grad=True)
    optimizer = EmoNavi([weight], **options)
    for step in range(40):
        before, weight.grad = weight.item(), torch.full_like(weight, step < 39)
        optimizer.param_groups[0]["lr"] *= multiplier if step == 39 else 1
        optimizer.observe(0.9**step)
        optimizer.step()
    return weight.item() - before, weight.item() - optimizer.state[weight]["average"].item()


def test_the_averages_momentum_adds_at_most_a_share_of_the_lead_over_the_average():
    change, lead = coasting()
    assert 0.5 < change / (9 / 48 * (lead - change)) < 0.95


@pytest.mark.parametrize("without", [{"dtype": torch.bfloat16}, {"multiplier": 0}, {"lr": 0.1, "betas": (0, 0.9)}])
def test_16_bit_weights_a_stopped_schedule_and_a_set_rate_have_none_of_it(without):
    change, lead = coasting(**without)
    assert change == 0 > lead


PER_ENTRY = (1 - 0.9) / math.sqrt((1 - 0.999) * (1 - 0.9**2 / 0.999))


@given(grads=gradients, preset=presets)
def test_no_entry_moves_by_more_than_7_27_steps(grads, preset):
    for optimizer, _, change in steps(grads, preset=preset):
        assert (change.abs() <= PER_ENTRY * optimizer.telemetry()["step_size"] + lead(optimizer).abs() + 1e-18).all()


def test_and_that_bound_is_reached():
    *_, (_, _, change) = steps([[(0.999 / 0.9) ** t] for t in range(150)], [1.0] * 150)
    assert -change.item() / RATE == pytest.approx(PER_ENTRY, rel=1e-6) == pytest.approx(7.27, abs=0.005)


@given(changes=st.lists(st.floats(-1, 1), min_size=1, max_size=60), most=st.sampled_from([1e-4, 1e-2]))
def test_lemma_3_sigma_is_bounded_by_how_fast_the_loss_changes(changes, most):
    losses = (2 + most * torch.tensor(changes, dtype=torch.float64).cumsum(0)).tolist()
    for optimizer, _, _ in steps([[1.0]] * len(losses), losses):
        assert abs(optimizer.telemetry()["sigma"]) <= math.tanh(5 * most * (1 / 0.01 - 1 / 0.3)) < 1


def test_and_a_ramp_approaches_that_bound():
    *_, (optimizer, _, _) = steps([[1.0]] * 800, [1e-3 * t for t in range(1, 801)])
    assert optimizer.telemetry()["sigma"] == pytest.approx(math.tanh(0.4833), abs=1e-3)


@pytest.mark.parametrize(("preset", "gain"), [("paper", 0), ("default", 0.05)])
def test_in_floating_point_sigma_reaches_1_so_only_a_floor_keeps_the_gain_above_0(preset, gain):
    *_, (optimizer, _, _) = steps([[1.0]] * 100, [1.0] * 95 + [1e6] * 5, preset=preset, alpha=5)
    assert (optimizer.telemetry()["sigma"], optimizer.telemetry()["gain"]) == (1, gain)


def descend(start, count, scale=1.0, factors=(1,), reported=1.0, **options):
    """On scale·(q − 1), with q = √(1 + w²), and the gradient times each factor in turn. Yields w before each step."""
    weight = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = EmoNavi([weight], **{"preset": "paper", "weight_decay": 0, **options})
    for step in range(count):
        w = weight.item()
        weight.grad = torch.tensor(scale * factors[step % len(factors)] * w / math.hypot(1, w), dtype=torch.float64)
        optimizer.observe(reported * scale * (math.hypot(1, w) - 1))
        optimizer.step()
        yield w, optimizer


def test_lemma_3s_bound_by_the_gradient_is_false():
    *_, (_, optimizer) = descend(10.0, 4, lr=0.1)
    assert abs(optimizer.telemetry()["sigma"]) == pytest.approx(0.938, abs=1e-3)
    assert abs(optimizer.telemetry()["sigma"]) > math.tanh(5 * 1 * (0.3 - 0.01))


def test_theorem_1s_regret_bound_is_false():
    ((w, optimizer),) = descend(1.0, 1, scale=2000)
    (state,) = optimizer.state.values()
    regret, bound = 2000 * (math.hypot(1, w) - 1), 1 / 2e-3 + 1e-3 * 2000**2 / 2 / (state["exp_avg_sq"].sqrt() + 1e-8)
    assert (regret, bound.item()) == pytest.approx((828.4, 544.7), abs=0.05)


def test_theorem_2_is_false_with_exact_gradients():
    # The default settings show it only after 200,000 steps; a short memory for v shows it at once.
    squares = [w * w / (1 + w * w) for w, _ in descend(1.0, 4000, lr=0.01, betas=(0.9, 0.9))]
    assert sum(squares[3000:]) > 0.9 * sum(squares[2000:3000]) > 1e-5


@pytest.mark.parametrize("amsgrad", [False, True])
def test_only_amsgrad_converges_on_the_reddi_sequence(amsgrad):
    options = {"factors": (4, -1, -1), "reported": 2 / 3, "betas": (0, 1 / 17), "lr": 0.01, "amsgrad": amsgrad}
    *_, (w, _) = descend(1.0, 3000, **options)
    assert abs(w) < 1e-2 if amsgrad else w > 2
