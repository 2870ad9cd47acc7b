"""The forms in which labels are written, and labels that make no sense as classes."""

import csv
import json
import random
from collections import Counter

import datasets
import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.data.labels import are_quantities, classes
from hf_emonavi.errors import UserError
from tests.data.rows import rows_of, source_of

BITS = [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]
NAMES = ["food", "speed", "tone", "cost"]
NAMED = [["cost", "food"], ["speed"], []]


def labelled(cells):
    return [{"text": f"text {number}", "labels": cell} for number, cell in enumerate(cells)]


def table(path, records):
    pandas.DataFrame(records).to_csv(path, index=False, quoting=csv.QUOTE_ALL)
    return path


def labels_of(rows):
    return [row["labels"] for row in rows]


@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_0_or_1_for_each_class_gives_as_many_classes_even_one_that_no_row_has(tmp_path, kind):
    source = source_of(tmp_path / "a.jsonl", labelled([list(map(kind, bits)) for bits in BITS]))
    assert labels_of(source.each()) == [["0", "3"], ["1"], []]
    assert source.labels() == ["0", "1", "2", "3"]


@given(st.integers(2, 6).flatmap(lambda n: st.lists(st.lists(st.integers(0, 1), min_size=n, max_size=n), min_size=1)))
def test_any_table_of_0_and_1_gives_the_places_of_its_ones(tmp_path_factory, bits):
    for spell in (json.dumps, numpy.array):
        path = table(tmp_path_factory.getbasetemp() / "bits.csv", labelled(map(spell, bits)))
        assert labels_of(rows_of(path)) == [[str(at) for at, bit in enumerate(row) if bit] for row in bits]


def test_lists_of_class_numbers_stay_that(tmp_path):
    assert labels_of(rows_of(tmp_path / "a.jsonl", labelled([[0, 1], [1, 0], [1]]))) == [["0", "1"], ["1", "0"], ["1"]]


def test_each_way_to_write_named_labels_gives_the_same(tmp_path):
    ticks = [dict(zip(NAMES, bits, strict=True)) for bits in BITS]
    columns = table(tmp_path / "columns.csv", [{"id": n, "text": "a"} | row for n, row in enumerate(ticks)])
    numbered = datasets.Dataset.from_list(labelled([list(map(NAMES.index, names)) for names in NAMED]))
    numbered.cast_column("labels", datasets.List(datasets.ClassLabel(names=NAMES))).to_parquet(tmp_path / "a.parquet")
    for rows in (
        rows_of(columns, label="cost,Speed, tone,food"),
        rows_of(tmp_path / "a.jsonl", labelled(ticks)),
        rows_of(table(tmp_path / "a.csv", labelled(map(" | ".join, NAMED))), label_separator="|"),
        rows_of(table(tmp_path / "a.csv", labelled(map(numpy.array, NAMED)))),
        rows_of(tmp_path / "a.parquet"),
    ):
        assert labels_of(rows) == NAMED
    with pytest.raises(UserError, match="--label_column 'food,speed,tone,cost'"):
        rows_of(columns)
    assert rows_of(columns, text="text")[0] == {"messages": [], "text": "a", "label": ""}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([*BITS, [1, 0, 1]], "line 4, field 'labels': expected a 0 or 1 for each of 4"),
        ([*BITS, [1, 0, -1, 0]], "line 4, field 'labels': expected a 0 or 1 for each of 4"),
        ([[2], [3], [4], [0, 0, 1]], "line 4, field 'labels': this is a 0 or 1 for each class"),
        ([[0.2, 0.8]], "a list of fractions"),
        ([{"cost": 3}], "'cost' must be 0 or 1"),
        ([["a", "b"], ["B", "a"]], "every row has the same labels, 'a', 'b'"),
        ([[], []], "list of labels is empty"),
        ([[f"word {n}"] for n in range(30)], "most classes have one row"),
    ],
)
def test_labels_that_cannot_be_learnt_are_refused(tmp_path, cells, cause):
    with pytest.raises(UserError, match=cause):
        source_of(tmp_path / "a.jsonl", labelled(cells)).labels()


def test_words_give_their_tags_as_classes_unless_all_have_one_tag(tmp_path):
    records = [{"tokens": ["a", "b"], "tags": ["O", tag]} for tag in ("O", "B-X")]
    assert source_of(tmp_path / "a.jsonl", records).labels() == ["B-X", "O"]
    with pytest.raises(UserError, match="the same labels"):
        source_of(tmp_path / "a.jsonl", records[:1]).labels()


def test_a_full_stop_or_an_exponent_makes_no_new_class():
    assert classes({"spam": 2, "Spam.": 1, "1": 1, "1E+00": 1, "C": 1, "C++": 1}, "a") == ["C", "C++", "spam", "1"]


def drawn(count, low, high, form="{}"):
    draw = random.Random(0)
    return Counter(form.format(draw.randint(low, high)) for _ in range(count))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        (drawn(400, 0, 95), "If so, add --regression"),
        (drawn(5000, 0, 100), "If so, add --regression"),
        (drawn(400, 2012, 2023), "If so, add --regression"),
        (drawn(400, 0, 95) + Counter(["n/a"]), "unlike 'n/a'"),
        (drawn(400, 0, 95, "{}%"), "as a plain number"),
        (drawn(100, 0, 300, "answer {}"), "most classes have one row"),
        (Counter(["a", "b", "c", "a, b"]), "--label_separator ','"),
        (Counter(["a|b", "a|c", "b|c"]), r"--label_separator '\|'"),
        (Counter(["a", "b", "c", "a b", "b c"]), "--label_separator ' '"),
    ],
)
def test_doubtful_classes_are_a_question_that_can_be_answered(counts, cause):
    assert not are_quantities(counts)
    with pytest.raises(UserError, match=f"{cause}.*--regression false"):
        classes(counts, "a")
    assert sorted(classes(counts, "a", as_they_are=True)) == sorted(counts)


@pytest.mark.parametrize(
    "counts",
    [
        drawn(400, 1, 5),
        drawn(3000, 0, 76),
        drawn(5000, 0, 150),
        drawn(400, 1, 30, "{:03}"),
        Counter(["good", "very good", "bad", "very bad", "Sci/Tech", "science", "fiction", "science fiction"]),
        Counter(["Portland, OR", "Salem, OR", "Portland, ME", "Bangor, ME", "Boise, ID", "Reno, NV"]),
    ],
)
def test_usual_classes_are_not_questioned(counts):
    assert sorted(classes(counts, "a")) == sorted(counts)
