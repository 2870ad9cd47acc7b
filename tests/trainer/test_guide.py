import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_emonavi import EmoNavi
from hf_emonavi.control import stop
from hf_emonavi.trainer import guide

ROWS = torch.tensor([1.0, 5.0, 9.0, 2.0])
LOOKS = [step for step in range(100) if guide.is_due(step, guide.BATCHES)]


class Run:
    """A weight that keeps moving, with held-out losses that are given for each look in turn."""

    def __init__(self, *looks):
        self.weight = torch.zeros(2, requires_grad=True)
        self.optimizer, self.averages, self.back = EmoNavi([self.weight]), {}, []
        self.guide = guide.Guide(self.optimizer, iter(looks).__next__, guide.BATCHES)

    def until(self, last):
        for step in range(last + 1):
            if step:
                self.weight.grad = torch.ones(2)
                self.optimizer.observe(1.0)
                self.optimizer.step()
            self.averages[step] = self.optimizer.snapshot()[0]
            self.back.append(self.guide.after(step))
        return self

    def factor(self):
        return self.optimizer.control.rate.brake.factor


@pytest.mark.parametrize("worse", [ROWS - 0.4, ROWS * math.nan])
def test_a_clear_rise_goes_back_to_the_best_average_at_a_quarter_of_the_rate(worse):
    run = Run(ROWS, ROWS - 0.5, worse).until(LOOKS[2])
    assert (run.back[-1], run.factor()) == (LOOKS[1], 0.25)
    assert run.weight.equal(run.averages[LOOKS[1]])
    assert not run.weight.equal(run.averages[LOOKS[2]])


def test_a_new_best_restores_half_of_the_rate():
    assert Run(ROWS, ROWS + 1, ROWS - 1).until(LOOKS[2]).factor() == 0.5


def test_a_rise_within_the_rows_noise_changes_nothing_unless_the_lowest_is_asked_for():
    unclear = ROWS + torch.tensor([1.0, -1.0, 1.0, -0.9])
    run = Run(ROWS, unclear).until(LOOKS[1])
    assert (set(run.back), run.factor()) == ({None}, 1)
    assert run.guide.finish(LOOKS[1], lowest=False) == LOOKS[1]
    assert run.guide.finish(LOOKS[1], lowest=True) == 0
    assert not run.weight.any()


def test_a_run_that_ends_between_looks_is_looked_at_once_more():
    assert Run(ROWS, ROWS + 1).until(5).guide.finish(5, lowest=False) == 0
    assert Run(ROWS, ROWS - 1).until(5).guide.finish(5, lowest=False) == 5


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(guide.SHORT_RUN, 3000), st.floats(0.1, 16))
def test_looks_are_under_a_twentieth_of_the_work(steps, batches):
    looks = sum(guide.is_due(step, batches) for step in range(steps + 1))
    assert 0 < looks * guide.FORWARD_COST * batches < 0.05 * steps


def test_each_early_look_can_end_a_run_whose_loss_has_settled():
    looks = [step for step in range(guide.SHORT_RUN + 10) if guide.is_due(step, guide.BATCHES)]
    for settled_at, following in itertools.pairwise(look for look in looks if look >= stop.MIN_STEPS / guide.GROWTH):
        state = stop.Stop()
        for step in looks[: looks.index(following) + 1]:
            assert state.reason is None
            state = stop.after_held_out(state, step, 1 + 1 / (1 + min(step, settled_at) / 50))
        assert "settled" in state.reason


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(guide.FEWEST_ROWS, 100), st.floats(10, 1e6))
def test_one_row_that_rises_far_is_no_clear_rise_but_half_of_them_are(rows, size):
    assert not guide.is_clearly_positive(torch.tensor([size] + [0.01] * (rows - 1)))
    assert guide.is_clearly_positive(torch.tensor([size, 0.0] * (rows // 2)))
