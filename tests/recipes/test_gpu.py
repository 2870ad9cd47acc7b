"""The recipes on a GPU."""

import functools
import traceback
from unittest import mock

import pytest
import torch
from transformers import DefaultFlowCallback

from hf_emonavi.optim.backends import gpu
from tests.devices import SIMULATED, on_gpu
from tests.support import tiny
from tests.support.runs import history


@on_gpu
@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_a_recipe_takes_the_kernels_and_ends_as_the_reference_does(recipes, device, recipe):
    flags = {"max_steps": 4, "bf16": False, "use_cpu": None}
    with mock.patch.object(gpu, "update", wraps=gpu.update) as update:
        ours = tiny.outcome(recipes(recipe, "ours", **flags))
    assert update.call_count >= 4
    assert {call.args[0].weights[0].device.type for call in update.call_args_list} == {device}
    reference = tiny.outcome(recipes(recipe, "reference", optim_args="path=reference", **flags))
    assert ours["eval_loss"] == pytest.approx(reference["eval_loss"], rel=1e-4)


@on_gpu
@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_fp16_finds_its_loss_scale_and_then_takes_the_steps_of_fp32(recipes, tmp_path, device, recipe):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.counting(8))  # Every step has the same rows.
    flags = {"train_file": data, "eval_file": data, "use_cpu": None, "logging_steps": 1, **tiny.BOLD}
    with mock.patch.object(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=2.0**21)):
        half = recipes(recipe, "half", fp16=True, max_steps=10, **flags)
    skipped = int(history(half, "emo/skipped")[-1])
    assert 0 < skipped < 7
    whole = recipes(recipe, "whole", bf16=False, max_steps=10 - skipped, **flags)
    assert tiny.outcome(half)["eval_loss"] == pytest.approx(tiny.outcome(whole)["eval_loss"], rel=5e-3)
    assert history(half, "grad_norm")[-1] == pytest.approx(history(whole, "grad_norm")[-1], rel=2e-2)


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="only the simulated device says who waited")
@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_our_code_does_not_wait_for_the_device_between_logs(recipes, monkeypatch, recipe):
    waits, ends = [], []

    def record(_):
        files = (frame.filename for frame in reversed(traceback.extract_stack()))
        waits.append(next(file for file in files if "/torch/" not in file and "/tests/" not in file))

    monkeypatch.setattr("tests.simulated.WAITS", mock.Mock(append=record))
    monkeypatch.setattr(DefaultFlowCallback, "on_step_begin", lambda *_, **__: ends.append(len(waits)))
    recipes(recipe, max_steps=5, bf16=False, use_cpu=None, tokens_per_pass=50)
    assert any("/hf_emonavi/" in file for file in waits[: ends[0]])
    assert not [file for file in waits[ends[1] : ends[4]] if "/hf_emonavi/" in file]
