import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.control import brake, controller, rate, signal
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Sums

STEADY = Sums({"body": 100.0}, l2=1.0, slope=0.0)
WITH_HEAD = replace(STEADY, l1={"body": 100.0, "head": 2.0})


def follow(losses, sums=STEADY, length=10**9, classes=100, **options):
    """The record that each step goes by. `sums` may be a function of the step; `length` is that of a pass."""
    options, control, decided = Options(**options), controller.Control(classes=classes), []
    for step, loss in enumerate(losses):
        decided.append(controller.decide(replace(control, passes=step // length), options, loss))
        control = controller.learn(decided[-1], loss, sums(step) if callable(sums) else sums, True, options)
    return decided


def value(control, group="body"):
    return controller.automatic_rate(control, group, Options())


def noisy(steps, mean=2.0, spread=0.2):
    return [mean + spread * (-1) ** step for step in range(steps)]


def staircase(length, passes):
    return [3 * 0.75 ** (step // length) for step in range(length * passes)]


def test_the_rate_warms_up_to_a_small_share_of_a_loss_that_does_not_fall():
    values = list(map(value, follow([2.0] * 300, replace(STEADY, slope=-1.0))))
    assert values[:3] == pytest.approx([1e-5, 1e-4, 4e-4])
    assert values[3:] == pytest.approx([0.08 * 2 / 100] * 297)


@pytest.mark.parametrize(("opening", "share"), [(1.0, 0.08), (2.4, 0.08 * 1.2**4), (4.0, 1.28), (50.0, 4.0)])
def test_the_share_may_grow_with_the_loss_that_was_won(opening, share):
    last = follow([opening] * 4 + [2.0] * 600, replace(STEADY, slope=-1.0))[-1]
    assert value(last) == pytest.approx(share * 2 / 100, rel=1e-3)


@pytest.mark.parametrize(("step", "expected"), [(10, 1.5e-3), (80, 16 / 80 * 2 / 400), (300, 0.08 * 2 / 400)])
def test_the_first_steps_may_be_longer_up_to_a_usual_rate(step, expected):
    assert value(follow([2.0] * 301, replace(STEADY, l1={"body": 400.0}))[step]) == pytest.approx(expected)


def test_the_ceiling_is_higher_where_the_gradient_is_steep_for_its_loss():
    assert value(follow([2.0] * 20, replace(STEADY, l2=6.0))[-1]) == pytest.approx(3 * 0.08 * 2 / 100)


def test_nothing_in_a_step_depends_on_its_own_loss_or_gradient():
    def last(loss, sums):
        return follow([*staircase(20, 2)[:30], loss], lambda at: sums if at == 30 else STEADY, length=20)[-1]

    assert last(99.0, Sums({"body": 1e4}, 50.0, -3.0)) == last(2.25, STEADY)


def test_the_coefficient_rests_where_the_slope_is_at_its_target():
    def coefficient(slope, **options):
        losses = [8.0] * 4 + [2.0] * 400
        return [at.rate.coefficient for at in follow(losses, replace(STEADY, slope=2 * slope), **options)]

    resting = coefficient(rate.SLOPE_TARGET)
    assert resting[-1] == pytest.approx(resting[-100], rel=1e-3)
    assert (coefficient(1.0)[-1], coefficient(-1.0)[-1]) == rate.COEFFICIENT_RANGE
    for off in ({"steer": False}, {"average": False}):
        assert coefficient(1.0, **off)[-1] == rate.FIRST_COEFFICIENT


def test_a_low_memory_member_has_no_slope_so_its_coefficient_fades_with_time():
    found = follow([8.0] * 4 + [2.0] * 2000, member="lynx", average=False)
    assert [found[at].rate.coefficient for at in (144, 900)] == pytest.approx([0.3, 0.12])


def test_a_burst_lowers_the_gain_and_moves_the_rate_no_more_than_its_first_batch():
    one, spoilt = (follow(noisy(50) + [20.0] * count + noisy(60)) for count in (1, 10))
    assert [at.gain for at in spoilt[:52]] == [1] * 52
    assert max(at.gain for at in spoilt[53:61]) < 0.1
    assert spoilt[-1].gain == 1
    assert value(spoilt[-1]) == pytest.approx(value(one[-1]))


@pytest.mark.parametrize(("bad", "back"), [(2, []), (3, [203]), (10, [203])])
def test_a_burst_of_three_sends_the_weights_back_to_their_average_once(bad, back):
    found = follow([8.0] * 4 + [2.0] * 196 + [20.0] * bad + [2.0] * 9)
    assert [step for step, at in enumerate(found) if controller.push(at) < 0] == back


def test_single_hard_batches_leave_the_gain_at_one():
    assert {at.gain for at in follow([0.01, 0.01, 0.01, 0.01, 0.01, 3.0] * 30)} == {1}


def test_a_lasting_rise_is_a_new_task():
    after = follow(noisy(200) + [1e3] * (signal.PATIENCE + 6), replace(STEADY, l1={"body": 1e4}))[-1]
    assert after.gain == pytest.approx(1, abs=0.01)
    assert value(after) == pytest.approx(0.08 * 1e3 / 1e4, rel=0.3)


@pytest.mark.parametrize(("classes", "share"), [(1, 1 / 8), (4, 1 / 4), (64, 1), (1000, 1)])
def test_a_head_has_its_own_rate_and_few_classes_lower_it(classes, share):
    found = follow([2.0] * 101, WITH_HEAD, classes=classes)
    assert value(found[100], "head") == pytest.approx(share**1.5 * 0.6 * 2 / 2)
    assert value(found[100]) == pytest.approx(0.6 * 0.12 * 1 / 100)
    assert value(follow([2.0] * 41, classes=classes)[-1]) == pytest.approx(0.08 * 2 / 100)  # no head


def test_a_gradient_that_grows_with_the_head_does_not_stop_the_body():
    def sums(step):
        return Sums({"body": 100.0 * (1 + step), "head": 2.0}, l2=1.0 + step, slope=0.0)

    found = follow([2.0] * 200, sums)
    assert value(found[-1]) == pytest.approx(value(found[10]))


def test_beside_a_head_the_body_slows_with_the_root_of_the_loss():
    fallen, level = (follow([8.0] * 4 + [last] * 600, WITH_HEAD)[-1] for last in (2.0, 8.0))
    assert value(fallen) == pytest.approx(value(level) / 2, rel=1e-3)


def test_the_rate_of_a_head_does_not_rise_as_its_gradient_falls():
    found = follow([2.0] * 200, lambda step: replace(STEADY, l1={"body": 100.0, "head": 2.0 if step < 20 else 0.1}))
    assert value(found[-1], "head") == pytest.approx(value(found[20], "head"))


def test_steps_that_are_too_long_at_the_start_shorten_at_once():
    found = follow([8.0] * 4 + [2.0] * 8, replace(STEADY, slope=0.8))
    assert found[-1].rate.coefficient < rate.FIRST_COEFFICIENT / 4


def test_a_gradient_that_vanishes_raises_the_rate_only_with_the_square_of_time():
    found = follow([2.0] * 90, lambda step: replace(STEADY, l1={"body": 100.0 * (step < 30)}))
    assert value(found[-1]) < ((90 + 16) / (30 + 16)) ** 2 * value(found[30])


positive = st.floats(1e-3, 1e3)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(positive, positive, positive, st.floats(-10, 10)), min_size=1, max_size=60), st.booleans())
def test_scaling_the_loss_changes_nothing_and_every_scalar_stays_in_range(steps, head):
    def outputs(by):
        def sums(at):
            _, l1, l2, slope = (by * part for part in steps[at])
            return Sums({"body": l1, "head": l2} if head else {"body": l1}, l2, slope)

        found = follow([by * step[0] for step in steps], sums, length=10)
        return [(value(at), value(at, "head"), at.gain, controller.average_weight(at)) for at in found]

    plain = outputs(1.0)
    assert plain == [pytest.approx(row) for row in outputs(2.0**-30)]
    assert all(0 < body < math.inf and 0 < gain <= 1 and 0 < weight <= 1 + 1e-12 for body, _, gain, weight in plain)


@pytest.mark.parametrize("first", [0.0, 1e-30])
def test_a_tiny_first_gradient_gives_no_huge_step(first):
    found = follow(noisy(200), lambda step: replace(STEADY, l1={"body": first}) if step < 3 else STEADY)
    assert max(map(value, found)) < 10 * 0.08 * 2 / 100
    assert value(found[-1]) == pytest.approx(0.08 * 2 / 100, rel=0.05)


def test_a_loss_of_zero_gives_a_rate_of_zero_and_the_rule_recovers():
    found = follow([0.0] * 5 + noisy(60), length=5)
    assert [value(at) for at in found[1:6]] == [0] * 5
    assert value(found[-1]) == pytest.approx(0.08 * 2 / 100, rel=0.1)


def test_a_loss_that_hovers_around_zero_gets_the_fallback_rate_and_one_that_falls_through_it_does_not():
    chance = random.Random(0)
    assert value(follow([1e-8, 1e-8, *(chance.gauss(0, 1e-8) for _ in range(50))])[-1]) == Options().fallback_lr
    assert value(follow([2.0] * 4 + [0.1] * 20 + [-1.0] * 50)[-1]) == pytest.approx(0.08 * 2 / 100)


def test_the_brake_slows_the_rates_and_the_average():
    braked, free = (follow(staircase(40, 8), WITH_HEAD, length=40, brake=on)[-1] for on in (True, False))
    assert value(braked, "head") == pytest.approx(brake.FLOOR * value(free, "head"), rel=0.05)
    assert value(braked) < 1.05 * brake.FLOOR * value(free)
    assert controller.average_weight(braked) < 0.2 * controller.average_weight(free)


def test_a_head_with_many_classes_may_memorise_more():
    def factor(classes):
        losses = [3 * 0.9 ** (step // 40) for step in range(120)]
        return follow(losses, WITH_HEAD, length=40, classes=classes)[-1].rate.brake.factor

    assert factor(77) == pytest.approx(1 + 2 * math.log(0.9) / (0.04 * 16), abs=0.01)
    assert factor(16) == pytest.approx(1 + 2 * math.log(0.9) / (0.04 * 8), abs=0.01)


@pytest.mark.parametrize(("opening", "momentum", "weight"), [(1.0, 0, 1), (8.0, 0.75, 0.5), (2e4, 0.95, 0.03)])
def test_momentum_is_earned_by_the_loss_that_was_won_but_not_beside_a_head(opening, momentum, weight):
    alone, beside = (follow([opening] * 4 + [2.0] * 1000, sums)[-1].rate for sums in (STEADY, WITH_HEAD))
    assert (rate.momentum(alone), rate.slope_weight(alone)) == pytest.approx((momentum, weight), rel=1e-3)
    assert (rate.momentum(beside), rate.slope_weight(beside)) == (0, 1)


def test_beside_a_head_only_outliers_are_clipped_unless_a_limit_or_a_rate_was_set():
    def limit(sums=WITH_HEAD, norm=3.0, **options):
        return controller.clip_limit(follow([2.0] * 9, replace(sums, l2=norm))[-1], Options(**options))

    assert limit() == 30
    assert limit(STEADY) == limit(norm=0.01) == limit(lr=1e-3) == limit(max_grad_norm=1.0) == 1
    assert limit(max_grad_norm=None) == math.inf


def test_an_absurd_batch_late_in_a_run_does_not_stop_the_rate():
    def sums(step):
        return Sums({"body": 1e9}, 1e7, 0.0) if step == 304 else STEADY

    found = follow([50.0] * 4 + [1.0] * 300 + [1e9, 1.0, 1.0], sums, steer=False)
    assert value(found[-1]) > value(found[304]) / 2


def test_a_rate_that_was_set_keeps_the_plain_average():
    assert controller.average_weight(follow(staircase(20, 3), length=20, lr=1e-3)[-1]) == 9 / 68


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
@pytest.mark.parametrize("distance", [0.01, 10.0, 300.0, 1000.0])
def test_it_solves_a_quadratic_at_any_scale(distance, floor):
    curvature = torch.logspace(0, 2, 8)

    found = minimise(lambda w: (curvature * (w / distance - 1) ** 2).mean() + floor, torch.zeros(8), 400)
    assert (found / distance - 1).abs().max() < 0.02


def test_it_solves_noisy_least_squares():
    generator = torch.Generator().manual_seed(0)
    truth = torch.linspace(-3, 3, 10).double()

    def loss_of(weights):
        inputs, noise = (torch.randn(shape, generator=generator).double() for shape in ((16, 10), (16,)))
        return (inputs @ (weights - truth) + 0.5 * noise).square().mean()

    assert (minimise(loss_of, torch.zeros(10), 600) - truth).abs().max() < 0.05
