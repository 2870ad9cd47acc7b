"""Entities and their F1. `test_tasks.py` has this task's losses, its stop, its resuming and DDP."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi.data.tokens import IGNORED, Encoder
from hf_emonavi.runs.evaluation import Evaluation, judge
from hf_emonavi.tasks.token_classification import WORD, Entity, TokenClassification, entities
from hf_emonavi.training.scores import Metrics, Ratio, Scores
from tests.support import tiny
from tests.support.tasks import files

TASK = TokenClassification(("O", "B-X", "I-X", "B-Y", "I-Y"))
TOKENIZER = tiny.make_tokenizer()
SCHEMES = {"IOB": "BBII", "IOBES": "SBIE", "BILOU": "UBIL"}  # For one word; and the first, an inner and the last.


@given(st.lists(st.tuples(st.sampled_from("OXY"), st.integers(1, 4))), st.sampled_from(list(SCHEMES.values())))
def test_any_scheme_gives_back_the_entities_that_it_spells(spans, scheme):
    tags, expected = [], []
    for kind, size in spans:
        expected += [Entity(kind, len(tags), len(tags) + size)] * (kind != "O")
        prefixes = scheme[0] if size == 1 else scheme[1] + scheme[2] * (size - 2) + scheme[3]
        tags += ["O" if kind == "O" else f"{prefix}-{kind}" for prefix in prefixes]
    assert entities(tags) == expected


def test_tags_that_follow_no_scheme():
    assert entities(["I-X", "I-X", "I-Y", "O", "I-Y"]) == [("X", 0, 2), ("Y", 2, 3), ("Y", 4, 5)]
    assert entities(["NOUN", "NOUN", "-LRB-"]) == [("NOUN", 0, 1), ("NOUN", 1, 2), ("-LRB-", 2, 3)]


def test_an_entity_counts_only_with_its_kind_and_both_its_ends():
    example = {"labels": [1, IGNORED, 2, 0, 3, 0, 1]}
    assert TASK.right(example, [1, 2, 0, 3, 0, 1]) == (6, 6)
    assert TASK.right(example, [1, 0, 0, 1, 0, 1]) == (2, 6)
    assert TASK.right(example, [1, 2, 0, 0, 0, 0]) == (2, 4)


@given(st.lists(st.tuples(st.sampled_from(["red", "Zürich", "東京", "@x_1", "."]), st.integers(0, 4)), min_size=1))
def test_a_sentence_of_any_length_has_each_tag_once_at_its_words_first_token(tagged):
    words, numbers = map(list, zip(*tagged, strict=True))
    examples = TASK.encode({"words": words, "tags": [TASK.labels[n] for n in numbers]}, Encoder(TOKENIZER, 12))
    assert max(len(one["input_ids"]) for one in examples) <= 12
    assert [label for one in examples for label in one["labels"] if label != IGNORED] == numbers
    found = []
    for one in examples:
        starts = [at for at, label in enumerate(one["labels"]) if label != IGNORED]
        found += [
            TOKENIZER.decode(one["input_ids"][a:b]).strip() for a, b in zip(starts, [*starts[1:], None], strict=True)
        ]
    assert found == words


def test_a_prompts_words():
    words = ["(", "O'Neil", ")", "@ada", "saw", "a.b/c", "東", "京", "."]
    assert WORD.findall("(O'Neil) @ada saw a.b/c東京.") == words


def test_a_conll_file_trains_and_the_result_names_the_entities_of_a_text(recipes, tmp_path):
    flags = files(tmp_path, "token_classification")
    rows = map(json.loads, flags["train_file"].read_text().splitlines())
    sentences = ["".join(f"{word} {tag}\n" for word, tag in zip(*row.values(), strict=True)) for row in rows]
    (tmp_path / "a.conll").write_text("\n".join(sentences))
    run = recipes("full", **flags | tiny.BOLD | {"train_file": tmp_path / "a.conll", "max_steps": 30})
    results = tiny.read_json(run / "all_results.json")
    assert [results[f"eval_{name}"] for name in ("entity_f1", "precision", "recall")] == pytest.approx([1, 1, 1])
    assert recipes.other("generate", run, "--prompt", "cat red dog  green") == "red [COLOUR]; green [OTHER]\n"
    assert recipes.other("generate", run, "--prompt", "cat dog") == "\n"


@pytest.mark.parametrize(("wanted", "useful"), [(5, None), (50, False)])
def test_finding_none_of_a_few_entities_is_not_called_a_failure(wanted, useful):
    def scored(loss):
        scores = Scores(Ratio([loss] * 50, [1] * 50), Ratio([0] * 50, [1] * wanted + [0] * (50 - wanted)))
        return Evaluation(loss, 0, 50, Metrics({"entity_f1": 0.0}), scores)

    assert judge(scored(0.1), scored(2.0), ("tagging nothing", 0.0), "entity_f1").useful is useful
