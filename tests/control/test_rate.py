"""What the rule does with a run, told as a list of losses."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.control import controller, signal
from hf_emonavi.control.options import Options
from hf_emonavi.control.rate import Rate, Sums


def gradient(size=1.0, slope=0.0, **others):
    """The body's, of this 2-norm, and those of other rate groups."""
    norms = {name: (2000 * l2, l2) for name, l2 in {"body": size, **others}.items()}
    return Sums(norms, math.hypot(size, *others.values()), slope)


STEADY, WITH_HEAD = gradient(), gradient(head=0.1)


def follow(losses, sums=STEADY, epoch=10**9, classes=100, **options):
    """The record that each step goes by. `sums` may be a function of the step; `epoch` is a number of steps."""
    options, control, decided = Options(**options), controller.Control(rate=Rate(classes=classes)), []
    for step, loss in enumerate(losses):
        control = replace(control, rate=replace(control.rate, epochs=step // epoch))
        decided.append(controller.decide(control, options, loss))
        control = controller.learn(decided[-1], loss, sums(step) if callable(sums) else sums, True, options)
    return decided


def value(control, group="body"):
    return controller.automatic_rate(control, group, Options())


def rates(*run, group="body", **options):
    return [value(control, group) for control in follow(*run, **options)]


def noisy(steps, mean=2.0, spread=0.2):
    return [mean + spread * (-1) ** step for step in range(steps)]


def labels(steps):
    """A plunge, and then a loss that halves every 100 steps, as with short answers."""
    return [3.5 * 0.9**step + 0.5 * 0.5 ** (step / 100) for step in range(steps)]


def test_the_rate_holds_up_while_the_loss_on_rows_seen_before_nears_zero():
    losses = labels(1000)
    found = rates(losses, gradient(slope=0.05), epoch=125)
    assert losses[-1] < losses[125] / 100
    assert found[-1] > found[125] / 4


def test_with_the_brake_off_the_rate_follows_the_training_loss_down_to_a_close_fit():
    found = rates(labels(1000), gradient(slope=0.05), epoch=125, brake=False)
    assert found[-1] < found[125] / 100


def test_a_run_that_has_won_more_of_its_loss_takes_longer_steps():
    level, some, most = (rates([4.0] * 4 + [last] * 300)[-1] for last in (4.0, 3.0, 1.0))
    assert 1.5 * level < some < most / 1.5


def test_the_rate_starts_small_peaks_early_and_then_levels_off():
    found = rates([2.0] * 3000)
    assert found[0] < max(found) / 10
    assert found.index(max(found)) < 10
    assert found[100] > 1.5 * found[1500] and found[1500] == pytest.approx(found[-1], rel=0.02)


def test_without_an_average_it_goes_on_falling():
    found = rates([2.0] * 3000, average=False)
    assert found[-1] < 0.75 * found[1500]


def test_a_quieter_gradient_as_from_a_larger_batch_gets_a_higher_rate():
    assert rates([2.0] * 50, gradient(0.5))[-1] == pytest.approx(2 * rates([2.0] * 50)[-1])


def test_a_tiny_gradient_gets_no_rate_that_would_wreck_a_model_until_the_loss_falls():
    level, fallen = (rates([4.0] * 4 + [last] * 50, gradient(0.01))[-1] for last in (4.0, 2.0))
    assert level <= 1e-3 < fallen / 10


def test_a_layer_that_falls_silent_does_not_lengthen_the_steps():
    found = rates([2.0] * 130, lambda step: gradient(1.0 if step < 30 else 0.01))
    assert found[-1] < 1.25 * found[30]


def test_weights_that_stray_far_from_their_average_slow_the_run_until_they_stop():
    def sums(step):
        return gradient(slope=2.0 * (100 <= step < 200))

    steered, free = (rates([2.0] * 400, sums, steer=on) for on in (True, False))
    assert steered[200] < free[200] / 10
    assert steered[-1] == free[-1]


def test_repeated_rows_slow_a_run_that_won_little_far_more_than_one_that_won_much():
    def kept(last):
        repeated, fresh = (rates([4.0] * 4 + [last] * 200, epoch=epoch)[-1] for epoch in (50, 10**9))
        return repeated / fresh

    assert kept(3.5) < 0.1 and kept(0.2) > 0.8


def test_a_handful_of_rows_is_not_braked_before_it_can_be_learnt():
    assert rates([2.0] * 30, epoch=2) == rates([2.0] * 30)


def test_nothing_in_a_step_depends_on_its_own_loss_or_gradient():
    def last(loss, sums):
        return follow([*labels(60), loss], lambda at: sums if at == 60 else STEADY, epoch=40)[-1]

    assert last(99.0, gradient(50.0, -3.0)) == last(0.3, STEADY)


def test_a_burst_lowers_the_gain_and_moves_the_rate_no_more_than_its_first_batch():
    one, spoilt = (follow(noisy(50) + [20.0] * count + noisy(60)) for count in (1, 10))
    assert [at.gain for at in spoilt[:52]] == [1] * 52
    assert max(at.gain for at in spoilt[53:61]) < 0.1
    assert [controller.average_weight(at) > 0 for at in spoilt[51:62]] == [True, *[False] * 9, True]
    assert spoilt[-1].gain == 1
    assert value(spoilt[-1]) == pytest.approx(value(one[-1]))


@pytest.mark.parametrize(("bad", "back"), [(2, []), (3, [203]), (10, [203])])
def test_a_burst_of_three_sends_the_weights_back_to_their_average_once(bad, back):
    found = follow([8.0] * 4 + [2.0] * 196 + [20.0] * bad + [2.0] * 9)
    assert [step for step, at in enumerate(found) if controller.momentum_share(at) < 0] == back


def test_single_hard_batches_leave_the_gain_at_one():
    assert {at.gain for at in follow([0.01, 0.01, 0.01, 0.01, 0.01, 3.0] * 30)} == {1}


def test_a_lasting_rise_is_a_new_task():
    after = follow(noisy(200) + [1e3] * (signal.PATIENCE + 20), gradient(100.0))[-1]
    assert after.gain == pytest.approx(1, abs=0.01)
    assert value(after) == pytest.approx(rates([1e3] * 20, gradient(100.0))[-1], rel=0.1)
    assert controller.average_weight(after) > 4 * controller.average_weight(follow(noisy(236))[-1])


def test_a_head_with_fewer_classes_takes_shorter_steps():
    two, some, many, most = (rates([2.0] * 50, WITH_HEAD, classes=n, group="head")[-1] for n in (2, 16, 100, 1000))
    assert 2 * two < some < many == most


def test_a_head_slows_as_the_loss_falls_and_the_body_does_not():
    fallen, level = (follow([8.0] * 4 + [last] * 400, WITH_HEAD)[-1] for last in (1.0, 8.0))
    assert value(fallen, "head") < value(level, "head") / 4
    assert value(fallen) == pytest.approx(value(level))


def test_a_gradient_that_grows_with_the_head_does_not_stop_the_body():
    found = rates([2.0] * 200, lambda step: gradient(1.0 + step, head=0.1))
    assert found[-1] == pytest.approx(found[10])


def test_the_rate_of_a_head_does_not_rise_as_its_gradient_falls():
    found = rates([2.0] * 200, lambda step: gradient(head=0.1 if step < 20 else 0.005), group="head")
    assert found[-1] == pytest.approx(found[20])


def test_a_named_rate_group_beside_a_head_has_a_rate_of_its_own():
    sums = replace(WITH_HEAD, norms={**WITH_HEAD.norms, "adapter": (200.0, 1.0)})
    last = follow([2.0] * 20, sums)[-1]
    assert value(last, "adapter") == pytest.approx(10 * value(last))


positive = st.floats(1e-3, 1e3)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(positive, positive, positive, st.floats(-10, 10)), min_size=1, max_size=60), st.booleans())
def test_scaling_the_loss_changes_nothing_and_every_scalar_stays_in_range(steps, head):
    def outputs(by):
        def sums(at):
            _, size, other, slope = (by * part for part in steps[at])
            return gradient(size, slope, **({"head": other} if head else {}))

        found = follow([by * step[0] for step in steps], sums, epoch=10)
        return [(value(at), value(at, "head"), at.gain, controller.average_weight(at)) for at in found]

    plain = outputs(1.0)
    assert plain == [pytest.approx(row) for row in outputs(2.0**-30)]
    assert all(0 < body < math.inf and 0 < gain <= 1 and 0 <= weight <= 1 + 1e-12 for body, _, gain, weight in plain)


@pytest.mark.parametrize("first", [0.0, 1e-30])
def test_a_tiny_first_gradient_gives_no_huge_step(first):
    found, usual = rates(noisy(200), lambda step: gradient(first) if step < 3 else STEADY), rates(noisy(200))
    assert max(found) < 2 * max(usual)
    assert found[-1] == pytest.approx(usual[-1], rel=0.05)


def test_a_loss_of_zero_gives_a_rate_of_zero_and_the_rule_recovers():
    found = rates([0.0] * 5 + noisy(300))
    assert found[1:6] == [0] * 5
    assert found[-1] == pytest.approx(rates(noisy(300))[-1], rel=0.1)


def test_a_loss_that_hovers_around_zero_gets_the_fallback_rate_and_one_that_falls_through_it_does_not():
    chance = random.Random(0)
    assert rates([1e-8, 1e-8, *(chance.gauss(0, 1e-8) for _ in range(50))])[-1] == Options().fallback_lr
    assert rates([2.0] * 4 + [0.1] * 20 + [-1.0] * 500)[-1] == pytest.approx(
        rates([2.0] * 4 + [1.0] * 520)[-1], rel=0.01
    )


def test_beside_a_head_only_outliers_are_clipped_unless_a_limit_or_a_rate_was_set():
    def limit(sums, **options):
        return controller.clip_limit(follow([2.0] * 9, sums)[-1], Options(**options))

    large = gradient(3.0, head=4.0)
    assert limit(large) > 5 * large.l2
    assert limit(gradient(3.0)) == limit(gradient(0.01, head=0.01)) == 1
    assert limit(large, lr=1e-3) == limit(large, max_grad_norm=1.0) == 1
    assert limit(large, max_grad_norm=None) == math.inf


def test_an_absurd_batch_late_in_a_run_does_not_stop_the_rate():
    found = rates([50.0] * 4 + [1.0] * 300 + [1e9, 1.0, 1.0], lambda step: gradient(1e7 if step == 304 else 1.0))
    assert found[-1] > found[304] / 2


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
