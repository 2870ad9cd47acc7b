"""Which evaluation is the better, and when a run stops, from numbers alone."""

from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.training.schedule import evaluation_steps
from hf_emonavi.training.scores import Ratio, Scores
from hf_emonavi.training.stopping import Point, is_better, reason_to_stop

EPOCH, LAST = 100, 5000


def stop_of(point_at, training_loss=1.0, trivial=0.0):
    history = [point_at(0)]
    for step in evaluation_steps(25, 25, LAST):
        history.append(point_at(step))
        if reason_to_stop(history, EPOCH, lambda: training_loss, trivial):
            return step
    return None


def by_loss(curve):
    return lambda step: Point(step, curve(step), None, None)


def scores(losses, right):
    return Scores(Ratio(losses, [1] * len(losses)), Ratio(right, [1] * len(right)))


@given(st.integers(10, 1500), st.floats(0.01, 100))
def test_a_run_stops_after_its_loss_turns_and_within_twice_that_time_at_any_scale(turn, scale):
    stopped = stop_of(by_loss(lambda step: scale * (1 + abs(step - turn) / turn)))
    assert max(turn, EPOCH) <= stopped <= max(2 * turn, 1.25 * EPOCH)


def test_a_loss_that_still_falls_goes_on_and_one_that_creeps_to_0_with_every_answer_right_does_not():
    assert stop_of(by_loss(lambda step: 1 / (1 + step))) is None
    assert stop_of(lambda step: Point(step, 1 / (1 + step), 1 / (1 + step), 1.0)) < 2 * EPOCH


def test_a_rising_loss_is_no_reason_to_stop_while_the_answers_improve():
    def point_at(step):
        return Point(step, 0.5 + step / 1000 if step else 4.0, 0.1, 0.3 + min(step, 600) / 1000)

    assert 600 < stop_of(point_at) < 1200
    assert 3 * EPOCH <= stop_of(point_at, training_loss=0.01) < 4 * EPOCH  # Unless its rows are known by heart.


def test_a_slow_start_is_waited_for():
    history = [Point(step, 1.0, None, None) for step in range(0, 70, 4)]
    assert [bool(reason_to_stop(history[:end], 4, None)) for end in (16, 17)] == [False, True]


def test_right_answers_choose_the_weights_and_their_probability_where_they_may_be_noise():
    unsure = scores([0.5] * 50, [1] * 35 + [0] * 15)
    sure_of_few_wrong = scores([0.01] * 45 + [9.0] * 5, [1] * 45 + [0] * 5)
    assert sure_of_few_wrong.loss.mean > unsure.loss.mean
    assert is_better(sure_of_few_wrong, unsure)
    assert not is_better(unsure, sure_of_few_wrong)
    lucky = scores([0.6] * 50, [1] * 36 + [0] * 14)
    assert is_better(unsure, lucky)
    assert not is_better(lucky, unsure)


def test_a_model_that_still_gives_the_commonest_answer_gets_three_epochs_to_find_the_others():
    def point_at(step):
        return Point(step, 0.2, 0.1, 0.95) if step else Point(0, 0.7, 0.5, 0.5)

    assert stop_of(point_at, trivial=0.9) == EPOCH
    assert 3 * EPOCH <= stop_of(point_at, trivial=0.95) < 4 * EPOCH
