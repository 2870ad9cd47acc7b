"""What is held out, and what a tokenizer loses."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_emonavi.data.split import Split
from tests.support import tiny


@given(st.lists(st.integers(20, 400), min_size=2, max_size=10), st.integers(0, 99))
def test_each_class_is_held_out_in_proportion(sizes, seed):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    train, held = Split().hold_out(np.random.RandomState(seed).permutation(len(strata)), strata)
    assert sorted([*train, *held]) == list(range(len(strata)))
    counts = Counter(strata[held].tolist())
    assert len(counts) == len(sizes)
    assert [counts[at] for at in range(len(sizes))] == pytest.approx(
        [len(held) * n / sum(sizes) for n in sizes], rel=0.4, abs=1.5
    )


def test_a_class_with_no_held_out_row_is_named(recipes, tmp_path):
    rows = [*tiny.labelled(60), {"text": "moon", "label": "rare"}]
    recipes(train_file=tiny.write_rows(tmp_path / "a.jsonl", rows), max_steps=1)
    assert "No held-out row has the class 'rare'" in recipes.messages


@pytest.mark.parametrize(("lost", "status"), [(1, 0), (30, 1)])
def test_unknown_tokens_are_counted_and_past_a_small_share_refused(recipes, tmp_path, lost, status):
    model = tiny.save_model(tmp_path / "model", "distilbert")
    backend = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate(["[PAD]", "[UNK]", *tiny.WORDS])}, "[UNK]")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]").save_pretrained(model)
    rows = tiny.labelled(30) + [{"text": "សួស្តី", "label": "NA"}] * lost
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    assert recipes.status(model_name_or_path=model, train_file=data, max_steps=1) == status
    assert f"of the text, in {lost} rows, and puts [UNK] there. The most is at {data}, line 31" in recipes.messages
