"""The stop signal on curves whose truth is known."""

import itertools
import json
import math
import random
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.control import controller
from hf_emonavi.control import stop as rule
from hf_emonavi.control.rate import GroupRate, Rate

scales = st.integers(-12, 12).map(lambda exponent: 10.0**exponent)
seeds = st.integers(0, 1000)


def follow(curve, steps, noise=0.0, seed=0, scale=1.0):
    """The step at which the signal rose, or None, and the state."""
    stop, generator = rule.Stop(), random.Random(seed)
    for step in range(1, steps + 1):
        stop = rule.after_loss(stop, scale * curve(step) * math.exp(generator.gauss(0, noise)))
        if stop.reason:
            return step, stop
    return None, stop


def plateau(step):
    return 1 + 2 * math.exp(-step / 40)


@given(seed=seeds, scale=scales, noise=st.sampled_from([0.0, 0.03, 0.12]))
def test_rises_on_a_plateau_at_any_scale(seed, scale, noise):
    step, stop = follow(plateau, 6000, noise, seed, scale)
    assert plateau(step) < 1.01
    assert step == follow(plateau, 6000, noise, seed)[0]
    assert "settled" in stop.reason


UNSETTLED = {
    "power law": lambda step: 3 * step**-0.15,
    "slow line": lambda step: 1 - step * 5e-5,
    "slow start": lambda step: 1 + 3 / (1 + math.exp((step - 2500) / 100)),
    "flat from the start": lambda step: 2.0,
    "towards zero": lambda step: math.exp(-step / 300),
}


@pytest.mark.parametrize("noise", [0.0, 0.01, 0.12])
@pytest.mark.parametrize("name", UNSETTLED)
def test_stays_down_while_there_is_more_to_gain(name, noise):
    for seed in range(10):
        step, stop = follow(UNSETTLED[name], 3000, noise, seed)
        assert (step, stop.diverging) == (None, False)


def test_a_rising_loss_is_diverging_and_not_settled():
    step, stop = follow(lambda step: plateau(step) + (step / 200) ** 2, 1000, 0.12)
    assert (step, stop.diverging) == (None, True)


def evaluate(curve, steps, every=10, scale=1.0):
    stop = rule.Stop()
    for step in range(0, steps + 1, every):
        stop = rule.after_held_out(stop, step, scale * curve(step))
        if stop.reason:
            return step, stop
    return None, stop


@given(scale=scales, pace=st.integers(10, 300), power=st.floats(0.7, 3))
def test_held_out_loss_settles_within_a_percent_of_a_run_three_times_as_long(scale, pace, power):
    def curve(step):
        return 1 + (1 + step / pace) ** -power

    step, stop = evaluate(curve, 1000 * pace, every=pace, scale=scale)
    assert "settled" in stop.reason
    assert curve(step) < 1.01 * curve(3 * step)


def test_held_out_loss_catches_overfitting():
    step, stop = evaluate(lambda step: 1 + (step / 100 - 1) ** 2, 1000)
    assert 100 < step <= 200
    assert "overfitting" in stop.reason


def test_held_out_loss_waits_out_a_slow_start_and_an_early_bump():
    assert evaluate(UNSETTLED["slow start"], 2800)[0] is None
    assert evaluate(lambda step: 2.2 if 0 < step < 40 else 2 - step / 1000, 500)[0] is None


def test_held_out_loss_overrules_the_training_loss():
    stop = rule.Stop()
    for step in range(1, 1000):
        stop = rule.after_loss(stop, plateau(step))
        stop = rule.after_held_out(stop, step, 3 - step / 1000)
    assert stop.reason is None


def test_the_state_stays_small():
    stop = rule.Stop()
    for step in range(1, 20000):
        stop = rule.after_held_out(rule.after_loss(stop, 1 / step), step, 1 / step)
    assert len(json.dumps(asdict(stop))) < 5000


@pytest.mark.parametrize(("groups", "stopped_at"), [(["body"], 96), (["body", "head"], 256)])
def test_a_classifier_waits_longer_for_a_loss_that_rests_before_it_falls_again(groups, stopped_at):
    control = controller.Control(rate=Rate(dict.fromkeys(groups, GroupRate())))
    losses = iter([1.6, 0.67, 0.32, 0.33, *[0.25] * 9])
    for step in itertools.count(0, 32):
        control = controller.after_held_out(replace(control, steps=step), next(losses))
        if control.stop.reason:
            break
    assert step == stopped_at
