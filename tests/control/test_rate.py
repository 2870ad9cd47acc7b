import math
import random
from dataclasses import replace

import pytest
import torch

from hf_emonavi import EmoNavi
from hf_emonavi.control import brake, rate, signal
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Rate, Sums

STEADY = Sums(l1=100.0, l2=1.0, slope=0.0)


def follow(losses, sums=STEADY, length=10**9, classes=100, **options):
    """The record after each step. `sums` may be a function of the step; `length` is that of a pass."""
    options, state, heard, states = Options(**options), rate.for_classes(Rate(), classes), signal.Signal(), []
    for step, loss in enumerate(losses):
        before, heard = heard, signal.advance(heard, loss, options)
        now = sums(step) if callable(sums) else sums
        state = rate.advance(state, before, heard, loss, now, step // length, options)
        state = rate.steer(state, step + 1, now.slope, options)
        states.append(state)
    return states


def noisy(steps, mean=2.0, spread=0.4):
    return [mean + spread * (-1) ** step for step in range(steps)]


def staircase(length, passes):
    return [3 * 0.75 ** (step // length) for step in range(length * passes)]


def test_the_rate_warms_up_to_a_share_of_the_loss_over_the_gradient():
    states = follow(noisy(41), steer=False)
    assert states[10].value == pytest.approx(11 / 20 * 0.3 * 2 / 100)
    assert states[40].value == pytest.approx(0.3 * 2 / 100)


def test_a_steps_rate_and_brake_do_not_depend_on_its_own_loss_or_gradient():
    def last(loss, sums):
        state = follow([*staircase(20, 2)[:30], loss], lambda at: sums if at == 30 else STEADY, length=20)[-1]
        return state.value, state.head_value, rate.average_weight(state, 31)

    assert last(0.1, Sums(1e4, 50.0, -3.0, 7.0)) == last(2.25, STEADY)


def test_a_loss_that_hardly_moves_is_aimed_at_only_as_far_as_it_has_shown_it_can():
    def value(mean, spread):
        return follow(noisy(41, mean, spread), steer=False)[-1].value

    assert value(3.0, 0.1) == pytest.approx(0.3 * 12 * 0.1 / 100) == value(4.0, 0.1)
    assert value(3.0, 0.0) == pytest.approx(0.3 * 0.2 * 3 / 100)


@pytest.mark.parametrize(("slope", "boldness"), [(-1.0, 4.0), (1.0, 0.02)])
def test_the_tangent_steers_the_boldness_to_its_bounds(slope, boldness):
    assert follow(noisy(200), replace(STEADY, slope=slope))[-1].boldness == boldness
    for off in ({"steer": False}, {"average": False}):
        assert follow(noisy(200), replace(STEADY, slope=slope), **off)[-1].boldness == 0.3


def test_a_low_memory_member_has_no_tangent_so_its_boldness_fades_with_time():
    def boldness(sums=STEADY, **options):
        states = follow(noisy(2000), sums, member="lynx", average=False, **options)
        return [states[at].boldness for at in (9, 79, 1999)]

    assert boldness() == pytest.approx([0.9, 0.45, 0.09])
    assert boldness(steer=False) == [0.3] * 3
    assert boldness(replace(STEADY, head_l1=2.0)) == pytest.approx([0.3, 0.3, 0.09], rel=0.1)  # a guessing classifier


@pytest.mark.parametrize(("opening", "target"), [(2.0, 0.02), (3.0, 0.04), (9.0, 0.06)])
def test_the_boldness_rests_at_a_tangent_that_grows_with_progress(opening, target):
    def drift(tangent):
        states = follow([opening] * 5 + noisy(1000, spread=0.2), lambda at: replace(STEADY, slope=2 * tangent))
        return math.log(states[-1].boldness / states[-101].boldness), states[-1].boldness

    change, boldness = drift(target)
    assert abs(change) < 0.01
    assert drift(2 * target)[1] < boldness < drift(target / 2)[1]


def test_a_burst_of_outlying_losses_is_not_trusted_and_leaves_the_rate_alone():
    losses = noisy(50) + [20.0] * 10 + noisy(10)
    states = follow(losses, steer=False)
    assert [state.trust < 0.02 for state in states] == [loss == 20 for loss in losses]
    assert states[-1].value == pytest.approx(states[49].value, rel=0.02)
    for off in ({"alpha": 0}, {"lr": 1e-3}):
        assert {state.trust for state in follow(losses, **off)} == {1}


def test_a_lasting_rise_comes_to_be_trusted():
    assert follow(noisy(200) + [1e3] * 115)[-1].trust == 1


def test_the_output_layer_has_a_rate_of_its_own():
    state = follow(noisy(41), replace(STEADY, head_l1=2.0), steer=False)[-1]
    assert state.head_value == pytest.approx(0.15 * 2 / 2)


@pytest.mark.parametrize(("classes", "share"), [(1, 1 / 8), (4, 1 / 4), (64, 1), (1000, 1)])
def test_few_classes_lower_both_rates_and_the_output_layers_only_once_it_has_grown(classes, share):
    states = follow(noisy(101), replace(STEADY, head_l1=2.0), classes=classes, steer=False)
    assert states[18].head_value == pytest.approx(0.95 * 0.15 * 2 / 2)
    assert states[100].head_value == pytest.approx(share * 0.15 * 2 / 2)
    assert states[100].value == pytest.approx(share**0.5 * 0.3 * 2 / 100)
    assert follow(noisy(41), classes=classes, steer=False)[-1].value == pytest.approx(0.3 * 2 / 100)  # no head


def test_a_classifier_that_only_guesses_is_treated_gently():
    def sums(step):
        return replace(STEADY, slope=-1.0, head_l1=2.0 if step < 20 else 0.5)

    guessing = follow(noisy(100, 4.0, 0.0), sums)[-1]
    assert guessing.boldness == 0.3
    assert guessing.head_value == pytest.approx(0.15 * 0.2 * 4 / 2, rel=0.1)
    assert follow([4.0] * 5 + noisy(100), sums)[-1].boldness > 1


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scaling_the_loss_changes_nothing(scale):
    chance = random.Random(0)
    losses = [loss * chance.uniform(0.9, 1.1) for loss in staircase(20, 4)]
    sums = [(chance.uniform(50, 150), 1.0, chance.gauss(0.1, 0.2), chance.uniform(1, 3)) for _ in losses]

    def outputs(by):
        states = follow([by * loss for loss in losses], lambda at: Sums(*(by * part for part in sums[at])), length=20)
        return [x for at, s in enumerate(states, 1) for x in (s.value, s.head_value, rate.average_weight(s, at))]

    assert outputs(scale) == pytest.approx(outputs(1.0))


@pytest.mark.parametrize("first", [0.0, 1e-30])
def test_a_tiny_first_gradient_gives_no_huge_step(first):
    states = follow(noisy(40), lambda step: replace(STEADY, l1=first) if step < 3 else STEADY, steer=False)
    assert max(state.value for state in states) < 2 * 0.3 * 2 / 100
    assert states[-1].value > 0.3 * 2 / 100


def test_a_gradient_that_vanishes_above_a_floor_does_not_blow_the_rate_up():
    states = follow(noisy(600), lambda step: replace(STEADY, l1=100.0 * (step < 30)), steer=False)
    assert states[-1].value < 8 * states[29].value


def test_a_loss_of_zero_gives_a_rate_of_zero_and_the_rule_recovers():
    states = follow([0.0] * 5 + noisy(60), length=5)
    assert [state.value for state in states[:5]] == [0] * 5
    assert 1e-3 < states[-1].value < math.inf


def test_the_brake_slows_the_rates_the_steering_and_the_average():
    def ends(sums):
        return (follow(staircase(40, 4), sums, length=40, brake=on)[-1] for on in (True, False))

    braked, free = ends(STEADY)
    assert braked.value < brake.FLOOR * free.value
    assert braked.boldness < 0.5 * free.boldness
    assert rate.average_weight(braked, 160) < 0.2 * rate.average_weight(free, 160)
    braked, free = ends(replace(STEADY, head_l1=2.0))
    assert braked.head_value == pytest.approx(brake.FLOOR * free.head_value, rel=0.05)


def test_a_rate_that_was_set_keeps_the_plain_average():
    assert rate.average_weight(follow(staircase(20, 3), length=20, lr=1e-3)[-1], 60) == 9 / 68


def minimise(loss_of, start, steps):
    weights = start.double().requires_grad_()
    optimizer = EmoNavi([weights])
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(weights)
        loss.backward()
        optimizer.observe(loss)
        optimizer.step()
    optimizer.eval()
    return weights.detach()


@pytest.mark.parametrize("floor", [0.0, 10.0])
@pytest.mark.parametrize("distance", [0.01, 10.0, 1000.0])
def test_it_solves_a_quadratic_at_any_scale(distance, floor):
    curvature = torch.logspace(0, 2, 8)

    def error(distance):
        found = minimise(lambda w: (curvature * (w / distance - 1) ** 2).mean() + floor, torch.zeros(8), 400)
        return (found / distance - 1).abs().max()

    # Above a floor the rule bursts now and then (docs/rule.md), and the last bits of a CPU's sums decide when.
    errors = torch.stack([error(distance * (1 + nudge / 100)) for nudge in range(7 if floor else 1)])
    assert errors.median() < (0.1 if floor else 0.02)
    assert errors.max() < 0.5


def test_it_solves_noisy_least_squares():
    generator = torch.Generator().manual_seed(0)
    truth = torch.linspace(-3, 3, 10).double()

    def loss_of(weights):
        inputs, noise = (torch.randn(shape, generator=generator).double() for shape in ((16, 10), (16,)))
        return (inputs @ (weights - truth) + 0.5 * noise).square().mean()

    assert (minimise(loss_of, torch.zeros(10), 600) - truth).abs().max() < 0.05


def test_the_average_stands_still_while_the_loss_is_distrusted():
    weights, idle = (torch.zeros(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = EmoNavi([weights, idle])

    def moves(loss, *params):
        before = [optimizer.state[param].get("average", param).clone() for param in (weights, idle)]
        optimizer.zero_grad()
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.observe(loss)
        optimizer.step()
        after = [optimizer.state[param]["average"] for param in (weights, idle)]
        return [(new - old).abs().max().item() for new, old in zip(after, before, strict=True)]

    for loss in noisy(30):
        usual = moves(loss, weights, idle)
    assert min(usual) > 0
    assert max(moves(1e3, weights)) < 1e-9 * min(usual)
    assert min(moves(loss, weights)) > 0.1 * min(usual)
