"""The automatic stop under the stock Trainer."""

import logging

import pytest
import torch

from hf_emonavi.trainer import card_section
from tests import tiny
from tests.support.trainers import Mean, plateau_rows


def overfitting(folder, **given):
    """Training rows count up and held-out rows are random, so the held-out loss soon rises."""
    made = tiny.trainer(folder, **{"max_steps": 100, "eval_strategy": "steps", "eval_steps": 8, **given})
    ids = torch.randint(tiny.VOCAB, (16, tiny.LENGTH), generator=torch.Generator().manual_seed(0))
    made.eval_dataset = [{"input_ids": row, "labels": row} for row in ids]
    return made


def test_a_run_is_not_cut_short_unless_asked(tmp_path):
    made = overfitting(tmp_path)
    made.train()
    assert made.state.global_step == 100
    assert (tiny.logged(made, "emo/settled")[0], tiny.logged(made, "emo/settled")[-1]) == (0, 1)


@pytest.mark.parametrize("resume_at", [8, 56, None])
def test_the_stop_says_why_and_survives_resume(tmp_path, caplog, resume_at):
    given = {"optim_args": "auto_stop=True", "save_strategy": "steps", "save_steps": 8}
    straight = overfitting(tmp_path, **given)
    with caplog.at_level(logging.WARNING, "hf_emonavi"):
        straight.train()
    step = straight.state.global_step
    assert 56 < step < 100
    assert f"stops at step {step}: the held-out loss rose" in caplog.text
    assert "Stopped automatically: the held-out loss rose" in card_section(straight)
    assert straight.state.log_history[-1]["emo/settled"] == 1

    resumed = overfitting(tmp_path / "again", **given)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{resume_at or step}"))
    assert (resumed.state.global_step, card_section(resumed)) == (step, card_section(straight))
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(straight.model))


def test_the_training_loss_alone_stops_a_run_with_a_checkpoint(tmp_path):
    made = tiny.trained(
        tmp_path,
        net=Mean(),
        data=plateau_rows(),
        max_steps=3000,
        optim_args="auto_stop=True",
        save_strategy="epoch",
        logging_steps=1000,
    )
    assert made.state.global_step < 3000
    assert "the training loss settled" in card_section(made)
    assert (tmp_path / f"checkpoint-{made.state.global_step}" / "optimizer.pt").exists()
    assert (made.model.guess - 3).abs().mean() < 0.1
