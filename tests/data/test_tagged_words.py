"""The rows of token classification."""

import json

import datasets
import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.data.rows import kind_of_row
from hf_emonavi.errors import UserError
from tests.data.rows import rows_of

WORDS = [["Ada", "'s", '"', "in", "Oslo"], ["#", "007"]]
TAGS = [["B-PER", "O", "O", "O", "B-LOC"], ["O", "B-PER"]]


def sentences(rows):
    assert {kind_of_row(row) for row in rows} == {"tokens"}
    return [[row["words"] for row in rows], [row["tags"] for row in rows]]


def conll(line, between, top=""):
    return top + between.join("".join(map(line.format, *pair)) for pair in zip(WORDS, TAGS, strict=True))


@pytest.mark.parametrize("name", ["a.conll", "train.txt", "train.tsv"])
@pytest.mark.parametrize(
    "text",
    [
        conll("{}\t{}\n", "\t\n"),
        conll("{}\t{}\n", "\n", "Token\tTag\n"),
        conll("{} {} \r\n", "\r\n\r\n", "\ufeff"),
        conll("{} NN I-NP {}\n", "\n-DOCSTART- -X- -X- O\n\n", "-DOCSTART- -X- -X- O\n\n"),
        conll("{} _ _ {}\n", "\n# id 2\tdomain=en\n", "# sent_id = 1\n"),
    ],
)
def test_a_conll_file_gives_its_sentences(tmp_path, name, text):
    assert sentences(rows_of(tmp_path / name, text)) == [WORDS, TAGS]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), min_size=1, max_size=30))
def test_any_words_survive_a_table_as_json_python_or_numpy_writes_them(tmp_path_factory, words):
    path, tags = tmp_path_factory.getbasetemp() / "words.csv", list(range(len(words)))
    for spell in (json.dumps, list, numpy.array):
        pandas.DataFrame({"tokens": [spell(words)], "ner_tags": [spell(tags)]}).to_csv(path, index=False)
        assert sentences(rows_of(path)) == [[words], [list(map(str, tags))]]


def test_a_list_of_class_labels_gives_their_names(tmp_path):
    names = ["O", "B-PER", "B-LOC"]
    table = datasets.Dataset.from_dict({"tokens": WORDS, "ner_tags": [list(map(names.index, row)) for row in TAGS]})
    table.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names))).to_parquet(tmp_path / "a.parquet")
    assert sentences(rows_of(tmp_path / "a.parquet")) == [WORDS, TAGS]


def test_other_columns_decide_whether_the_words_are_meant(tmp_path):
    path, record = tmp_path / "a.jsonl", {"text": "a b", "tokens": ["a", "b"], "tags": ["O", "O"], "pos": ["X", "Y"]}
    assert sentences(rows_of(path, [record])) == [[["a", "b"]], [["O", "O"]]]
    assert sentences(rows_of(path, label="pos")) == [[["a", "b"]], [["X", "Y"]]]
    assert sentences(rows_of(path, text="pos", label="tags")) == [[["X", "Y"]], [["O", "O"]]]
    assert kind_of_row(rows_of(path, text="text")[0]) == "text"
    assert kind_of_row(rows_of(path, [record | {"tokens": 2}])[0]) == "text"
    assert kind_of_row(rows_of(path, [record | {"intent": "ask"}])[0]) == "labelled"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", [{"tokens": ["a"], "tags": [1]}, {"tokens": ["a", "b"], "tags": [1]}], "line 2: 2 words but 1"),
        ("a.jsonl", [{"tokens": ["a", "b"], "tags": ["O", None]}], "line 1: the word 'b' has no tag"),
        ("a.csv", "tokens,tags\n['a' ... 'z'],[0 ... 0]\n", "line 2, field 'tokens': expected a list"),
        ("a.conll", "a\tO\nb\n", "line 2: expected 2 columns"),
        ("a.conll", "1 a O\n2 b O\n3 c O\n4 d O\n", "line 1: the first column numbers the words"),
    ],
)
def test_words_without_their_tags_are_refused(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        rows_of(tmp_path / name, content)
