"""The losses of every task through both recipes. AdamW keeps them apart from our rule.

They are as release 0.5.0 gave them, except a regression's, whose labels it did not standardise.
"""

import pytest

from tests.support import tiny
from tests.support.runs import ROOT, history
from tests.support.tasks import CASES, without_dropout

PINNED = tiny.read_json(ROOT / "tests/fixtures/pinned-losses.json")
ROWS = {task: case[:2] for task, case in CASES.items()} | {
    "chats": ("llama", lambda count, seed=0: [row | {"system": "sun moon"} for row in tiny.counting(count, seed)]),
    "texts": ("llama", lambda count, seed=0: [{"text": row["prompt"]} for row in tiny.counting(count, seed)]),
    "classification": ("distilbert", tiny.labelled),
}


def losses(recipes, tmp_path, case):
    task, recipe = case.split()
    kind, rows = ROWS[task]
    flags = {
        "model_name_or_path": tiny.save_model(tmp_path / "model", kind, tiny.CHAT_TEMPLATE),
        "train_file": tiny.write_rows(tmp_path / "train.jsonl", rows(20)),
        "eval_file": tiny.write_rows(tmp_path / "held.jsonl", rows(7, seed=1)),
        "per_device_train_batch_size": 8,
    }
    run = recipes(
        recipe, optim="adamw_torch", learning_rate=3e-3, max_steps=5, logging_steps=1, **without_dropout(flags)
    )
    results = tiny.read_json(run / "all_results.json")
    return [results["base_loss"], *history(run, "loss"), results["eval_loss"]]


@pytest.mark.parametrize("case", PINNED)
def test_the_losses_before_at_each_step_and_after(recipes, tmp_path, case):
    assert losses(recipes, tmp_path, case) == pytest.approx(PINNED[case], rel=2e-4)
