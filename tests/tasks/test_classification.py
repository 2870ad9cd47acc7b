import pytest

from tests.support import tiny
from tests.support.runs import history, scores_by_the_cards_own_example


@pytest.fixture
def files(tmp_path):
    return {
        "train_file": tiny.write_rows(tmp_path / "train.jsonl", tiny.labelled(60)),
        "eval_file": tiny.write_rows(tmp_path / "held.jsonl", tiny.labelled(13, seed=1)),
    }


@pytest.mark.parametrize("recipe", ["lora", "full"])
@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_a_classifier_keeps_its_names_and_reports_its_accuracy(recipes, files, tmp_path, recipe, kind):
    run = recipes(
        recipe, model_name_or_path=tiny.save_model(tmp_path / "model", kind), max_steps=40, **tiny.BOLD, **files
    )
    results = tiny.read_json(run / "all_results.json")
    reported = results["eval_loss"], results["eval_accuracy"]
    assert reported == pytest.approx(scores_by_the_cards_own_example(run), abs=1e-5)
    assert results["eval_accuracy"] > 0.9
    assert recipes.other("generate", run, "--prompt", "one two six two") == "007\n"


def test_a_classifiers_loss_is_the_same_for_any_accumulation(recipes, files):
    losses = [
        history(
            recipes(
                "full",
                str(size),
                max_steps=3,
                logging_steps=1,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=8 // size,
                **files,
            ),
            "loss",
        )
        for size in (8, 2)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize(("recipe", "flag"), [("lora", "adapter"), ("full", "model_name_or_path")])
def test_a_classifier_goes_on_with_its_own_numbering_on_fewer_labels(recipes, files, tmp_path, recipe, flag):
    first = recipes(recipe, "first", max_steps=5, **files)
    fewer = tiny.write_rows(tmp_path / "fewer.jsonl", [row for row in tiny.labelled(30) if row["label"] != "007"])
    run = recipes(recipe, max_steps=1, eval_on_start=True, **files | {flag: first, "train_file": fewer})
    assert history(run, "eval_loss")[0] == pytest.approx(tiny.outcome(first)["eval_loss"], abs=1e-6)


def test_labels_that_cannot_be_learned_are_refused(recipes, files, tmp_path):
    odd = tiny.write_rows(tmp_path / "odd.jsonl", [{"text": "red", "label": "sky"}, {"text": "owl", "label": "sky"}])
    assert "line 1: the label 'sky' is not among those trained" in recipes.error(**files | {"eval_file": odd})
    assert "every row has the label 'sky'" in recipes.error(train_file=odd)
    assert "only one has labels" in recipes.error(eval_file=odd)
