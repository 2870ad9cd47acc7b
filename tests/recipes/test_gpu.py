"""The recipes on a GPU."""

from unittest import mock

import pytest

from hf_emonavi.optim.backends import gpu
from tests.devices import on_gpu
from tests.recipes import tiny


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
