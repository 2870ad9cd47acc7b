"""The automatic batch, and the order of the rows."""

import signal

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.data.batches import LikeLengths
from hf_emonavi.data.tokens import IGNORED
from hf_emonavi.training import schedule
from tests.support import tiny
from tests.support.forks import signal_during


def examples(count, length, opening=0):
    ids = [[0] * opening + [at % 7 + 1] * length for at in range(count)]
    labels = [[IGNORED] * (opening + length - 1) + [1]] * count
    return Dataset.from_dict({"input_ids": ids, "labels": labels, "length": [opening + length] * count})


def test_the_batch_grows_with_the_data_and_is_counted_in_tokens():
    assert schedule.automatic_batch(examples(100, 16)) == 8
    assert schedule.automatic_batch(examples(10_000, 16)) == 32
    assert schedule.automatic_batch(examples(10_000, 64)) == 16
    assert schedule.automatic_batch(examples(10_000, 16, opening=48)) == 32


def test_a_run_keeps_the_batch_that_was_typed_or_that_it_began_with(recipes, monkeypatch):
    def rows_per_step(run):
        return tiny.read_json(run / "emonavi_run.json")["run"]["batch"]["rows_per_step"]

    with monkeypatch.context() as patch:
        patch.setattr(schedule, "BATCH_PER_ROOT", 9)
        assert rows_per_step(recipes(out="typed", max_steps=1, per_device_train_batch_size=3)) == 3
        assert rows_per_step(recipes(out="accumulated", max_steps=1, gradient_accumulation_steps=3)) == 24
        straight = recipes(out="straight", max_steps=4)
        assert rows_per_step(straight) == rows_per_step(recipes(max_steps=2)) == 16
    assert tiny.outcome(recipes(max_steps=4)) == tiny.outcome(straight)


@given(st.lists(st.integers(1, 99), min_size=1, max_size=200), st.integers(1, 9), st.integers(1, 9))
def test_an_epoch_has_every_row_once(lengths, rows, steps):
    assert sorted(LikeLengths(np.array(lengths), rows, steps, seed=0)) == list(range(len(lengths)))


def test_steps_of_like_length_need_little_padding_and_follow_no_pattern():
    lengths = np.random.RandomState(0).geometric(0.05, 6400)
    order = LikeLengths(lengths, 32, schedule.SORTED_STEPS, seed=0)
    first, order.epoch = list(order), 1
    widths = lengths[first].reshape(-1, 32).max(1)
    assert widths.mean() < 0.4 * lengths.reshape(-1, 32).max(1).mean()
    assert 0.4 < np.mean(np.diff(widths) > 0) < 0.6
    assert list(order) == list(order) != first


def test_a_classifier_in_that_order_resumes_exactly_in_its_second_epoch(recipes, gpt2, tmp_path):
    flags = {"model_name_or_path": gpt2, "train_file": tiny.write_rows(tmp_path / "a.jsonl", tiny.labelled(100))}
    straight = tiny.outcome(recipes("full", "straight", max_steps=15, **flags))
    with pytest.MonkeyPatch.context() as patch:
        signal_during(12, signal.SIGTERM, patch.setattr)
        assert recipes.status("full", max_steps=15, **flags) == 128 + signal.SIGTERM
    assert tiny.outcome(recipes("full", max_steps=15, **flags)) == straight
    assert tiny.outcome(recipes("full", "typed", max_steps=15, per_device_train_batch_size=8, **flags)) != straight
