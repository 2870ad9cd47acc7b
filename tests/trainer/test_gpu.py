"""Trainer on a GPU."""

import math
from unittest import mock

import pytest
import torch
from transformers import Trainer

from hf_emonavi.optim.step import Step
from hf_emonavi.trainer import TrainingFailed, find_optimizer
from tests import tiny
from tests.devices import on_gpu

pytestmark = pytest.mark.filterwarnings("ignore:EmoNAVI", "ignore::RuntimeWarning")


@on_gpu
@pytest.mark.parametrize("lora", [False, True])
def test_it_trains_evaluates_saves_and_resumes_as_the_reference_does(tmp_path, device, lora, caplog):
    def run(folder, path, resume=None):
        given = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        made = tiny.trainer(tmp_path / folder, tiny.model(lora), optim_args=f"path={path}", use_cpu=False, **given)
        made.train(resume_from_checkpoint=resume)
        assert made.model.device.type == device
        return made

    ours, reference = run("ours", "auto"), run("reference", "reference")
    assert "path: triton" in caplog.text
    for other in (reference, run("resumed", "auto", str(tmp_path / "ours" / "checkpoint-2"))):
        torch.testing.assert_close(tiny.weights(ours.model), tiny.weights(other.model), rtol=0, atol=1e-4)
        for key in ("grad_norm", "emo/step_size"):
            assert tiny.logged(ours, key) == pytest.approx(tiny.logged(other, key), rel=1e-3)


@on_gpu
def test_the_loop_goes_on_to_the_next_batch_without_asking_for_the_step(tmp_path, device):
    in_flight = []
    note = tiny.at("on_step_begin", lambda *_, **__: in_flight.append(find_optimizer(made).in_flight is not None))
    made = tiny.trainer(tmp_path, max_steps=4, logging_steps=100, callbacks=[note], use_cpu=False)
    with mock.patch.object(Step, "_heard", autospec=True, side_effect=Step._heard) as heard:
        made.train()
    assert (in_flight, heard.call_count) == ([False, True, True, True], 4)


@on_gpu
def test_bad_steps_end_the_run_and_spare_the_checkpoints(tmp_path, device):
    class Spoilt(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (math.nan if self.state.global_step else 1)

    made = tiny.trainer(tmp_path, cls=Spoilt, max_steps=4, save_strategy="steps", save_steps=3, use_cpu=False)
    with pytest.raises(TrainingFailed, match="last 3 steps"):
        made.train()
    assert not list(tmp_path.glob("checkpoint-*"))
    assert tiny.weights(made.model).isfinite().all()
