"""Every member by its name under the stock Trainer."""

import pytest
import torch

from hf_emonavi.registration import NAMES
from hf_emonavi.trainer import card_section, find_optimizer
from tests import tiny


@pytest.mark.parametrize("name", NAMES)
def test_learns_with_no_rate_logs_and_resumes(tmp_path, name):
    given = {"optim": name, "max_steps": 40, "save_strategy": "steps", "save_steps": 25, "data": tiny.rows(320)}
    straight = tiny.trained(tmp_path, **given)
    assert type(find_optimizer(straight)).__name__.lower() == name
    assert f"`member={NAMES[name]}`" in card_section(straight) or name == "emonavi"
    assert min(tiny.logged(straight, "emo/step_size")) > 0
    assert tiny.held_out_loss(straight.model) < 2.5  # from 3.47
    resumed = tiny.trainer(tmp_path, **given)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-25"))
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(straight.model))
