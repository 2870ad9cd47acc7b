"""A checkpoint of each released format still opens, whole. The fixtures are never written again."""

import json
from pathlib import Path

import pytest
import torch

from hf_emonavi.trainer import find_optimizer
from tests import tiny

# Written by tiny.trained(max_steps=10), with an evaluation and a save on the last step.
FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("checkpoint-format-*"))


def test_the_current_format_has_a_fixture():
    from hf_emonavi.optim.stored import FORMAT

    assert [path.name for path in FIXTURES] == [f"checkpoint-format-{number + 1}" for number in range(FORMAT)]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_opens_whole_and_trains_on(tmp_path, fixture):
    *_, logged, evaluated = json.loads((fixture / "trainer_state.json").read_text())["log_history"]
    made = tiny.trainer(tmp_path, max_steps=10)
    made.train(resume_from_checkpoint=str(fixture))
    optimizer = find_optimizer(made)
    assert optimizer.telemetry() == {key[4:]: value for key, value in logged.items() if key.startswith("emo/")}
    saved = torch.load(fixture / "optimizer.pt", weights_only=True)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert tiny.held_out_loss(made.model) == pytest.approx(evaluated["eval_loss"], abs=1e-5)

    longer = tiny.trainer(tmp_path, max_steps=20)
    longer.train(resume_from_checkpoint=str(fixture))
    assert find_optimizer(longer).control.steps == 20
    assert tiny.held_out_loss(longer.model) < evaluated["eval_loss"] - 0.1
