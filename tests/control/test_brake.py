import math
import random

import numpy as np
import pytest

from hf_emonavi.control import brake


def factors(loss_at, length, passes, noise=0.0, seed=0, aim=0.5, lenience=1.0, opening=None):
    """The factor after each step, for a loss given by the pass and the share of it that is done."""
    chance, state, seen = random.Random(seed), brake.Brake(), []
    for step in range(length * passes):
        done, at = divmod(step, length)
        loss = loss_at(done, (at + 0.5) / length) * math.exp(chance.gauss(0, noise))
        state = brake.record(brake.press(state, lenience), loss, aim, done, opening or loss_at(0, 0))
        seen.append(state.factor)
    return seen


def staircase(done, share):
    return 3 * 0.8**done


def slide(done, share):
    return 3 * 0.8 ** (done + share)


@pytest.mark.parametrize("power", [0, 2])
def test_the_line_is_the_weighted_least_squares_fit(power):
    losses, steps = np.random.default_rng(0).uniform(1, 2, 30), np.arange(1, 31)
    line = brake.Line()
    for loss in losses:
        line = line.add(loss, 0.0, power)
    weights = steps * (steps + 1) if power else np.ones(30)
    fit = np.polynomial.Polynomial.fit(steps, losses, 1, w=np.sqrt(weights))
    assert line.loss * (1 + line.fall_to_middle) == pytest.approx(fit(0.5))
    assert line.loss * (1 - line.fall_from_middle) == pytest.approx(fit(30.5))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("length", [16, 200])
def test_it_tells_a_staircase_from_a_slide_that_falls_as_far(length, seed):
    stairs = factors(staircase, length, 4, 0.04, seed)
    assert set(stairs[:length]) == {1}
    assert stairs[2 * length - 1] < 0.3
    assert stairs[-1] < 0.1
    assert factors(slide, length, 4, 0.04, seed)[-1] > 0.7


def test_it_acts_early_in_a_long_second_pass():
    assert factors(staircase, 1000, 2, 0.05)[1050] == pytest.approx(1 / 4, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_plateau_is_not_braked(seed):
    assert factors(lambda *_: 4.0, 20, 30, 0.05, seed)[-1] > 0.8


def test_a_run_that_learns_much_may_memorise_more():
    def both(done, share):
        return staircase(done, share) * 0.4 ** (done + share)

    assert factors(both, 50, 3)[-1] > 0.7 > 0.12 > factors(staircase, 50, 3)[-1]


def test_the_fall_within_the_first_pass_counts_as_learnt():
    assert factors(staircase, 50, 2, opening=30.0)[-1] > 0.8 > 0.3 > factors(staircase, 50, 2)[-1]


def test_it_closes_no_faster_than_the_square_of_the_passes():
    assert factors(staircase, 50, 4)[49::50] == pytest.approx([1, 1 / 4, 1 / 9, 1 / 16], rel=1e-3)


def test_lenience_allows_more_memorising():
    def low_stairs(done, share):
        return 3 * 0.95**done

    assert factors(low_stairs, 16, 2, lenience=4)[-1] > 0.5 > 0.3 > factors(low_stairs, 16, 2)[-1]


def test_a_drop_that_the_steps_were_too_short_to_memorise_is_learning():
    assert min(factors(staircase, 16, 4, aim=0.001)) > 0.95


def test_learning_never_stops():
    assert min(factors(staircase, 16, 20)) == pytest.approx(brake.FLOOR)


@pytest.mark.parametrize("length", [1, 3])
def test_passes_too_short_to_show_a_trend_are_not_braked(length):
    assert set(factors(staircase, length, 30)) == {1}


def test_a_loss_of_zero_is_harmless():
    assert set(factors(lambda done, _: float(done == 1), 8, 4)) == {1}
