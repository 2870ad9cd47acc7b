import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.control import signal
from hf_emonavi.control.options import Options, build

PAPER = build({"preset": "paper"})


def after(losses, options=Options()):  # noqa: B008
    state = signal.Signal()
    for loss in losses:
        state = signal.advance(state, loss, options)
    return state


def test_the_averages_start_as_plain_means():
    state = after([4.0, 1.0, 1.0, 2.0])
    assert state.long == pytest.approx(2.0)
    assert after([4.0, 1.0, 1.0]).short == pytest.approx(2.0)
    assert after([4.0, 1.0, 1.0, 1.0]).short == pytest.approx(2.0 - 0.3 * 1.0)


def test_the_papers_averages_start_at_the_first_loss():
    state = after([4.0, 2.0], PAPER)
    assert (state.short, state.long) == pytest.approx((3.4, 3.98))
    assert state.sigma == pytest.approx(math.tanh(5 * (3.4 - 3.98)))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=30), st.sampled_from([1e-9, 1e-3, 1e6]))
def test_sigma_has_no_units(losses, scale):
    assert after([scale * loss for loss in losses]).sigma == pytest.approx(after(losses).sigma, abs=1e-9)


def test_sigma_follows_the_direction_of_the_loss():
    assert after([2.0] * 50 + [3.0, 3.0]).sigma > 0 > after([2.0] * 50 + [1.0]).sigma
    assert after([2.0] * 50).sigma == after([0.0] * 50).sigma == 0


def test_a_spike_slows_learning_but_stops_it_only_in_the_paper():
    losses = [1.0] * 200 + [1e3, 1e3]
    assert signal.gain(after(losses).sigma, Options()) == 0.05
    assert signal.gain(after(losses, PAPER).sigma, PAPER) == 0
