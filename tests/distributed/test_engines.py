"""Every engine against one process, on the same global batches."""

import functools
import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_emonavi.trainer import find_optimizer
from tests import launch, tiny
from tests.distributed import worker
from tests.support.trainers import Mean, interrupted, plateau_rows, reloaded

pytestmark = pytest.mark.processes
each_engine = pytest.mark.parametrize("engine", launch.ENGINES)

# Two groups with weights in them, a clip that bites, an evaluation on the way, and one of each kind of bad step.
RUN = {
    "max_steps": 23,
    "weight_decay": 0.1,
    "max_grad_norm": 0.02,
    "eval_strategy": "steps",
    "eval_steps": 7,
    "faults": {4: "loss", 9: "gradient", 13: "empty"},
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def run(lora, direction="auto"):
        folder = tmp_path_factory.mktemp("alone")
        return worker.run(
            "single", folder, lora=lora, optim_args=f"direction={direction}", **RUN
        ), worker.saved_weights(folder)

    return run


def assert_agrees(outcome, folder, expected, expected_weights):
    for key in ("emo/ema_short", "emo/step_size", "emo/skipped"):
        assert outcome.logged(key) == pytest.approx(expected.logged(key), rel=1e-4)
    assert outcome.logged("emo/ema_short")[0] == pytest.approx(expected.logged("loss")[0], abs=1e-5)
    assert outcome.logged("emo/skipped")[-1] == 3
    for key, tolerance in (("loss", 1e-4), ("grad_norm", 1e-3)):  # past the bad steps, where Trainer makes values up
        assert outcome.logged(key)[13:] == pytest.approx(expected.logged(key)[13:], rel=tolerance)
    assert outcome.eval_loss == pytest.approx(expected.eval_loss, rel=1e-4)
    torch.testing.assert_close(worker.saved_weights(folder), expected_weights, rtol=0, atol=2e-3)


@each_engine
@pytest.mark.parametrize(("lora", "subclass"), [(False, False), (True, True)], ids=["full, flag", "LoRA, subclass"])
def test_agrees_with_one_process_and_saves_the_average(tmp_path, alone, engine, lora, subclass):
    outcome = worker.run(engine, tmp_path, lora=lora, subclass=subclass, **RUN)
    assert_agrees(outcome, tmp_path, *(alone(lora, "adam") if lora and engine.startswith("zero") else alone(lora)))
    assert outcome.collectives <= 1 + 2 * RUN["max_steps"]
    assert tiny.held_out_loss(reloaded(tmp_path, lora)) == pytest.approx(outcome.eval_loss, abs=1e-5)


@pytest.mark.skipif(not launch.HAS_DEEPSPEED, reason="the deepspeed extra is not installed")
@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_offloading_does_not_replace_the_optimizer(tmp_path, alone, engine):
    flags = ["--offload_optimizer_device", "cpu"]
    assert_agrees(worker.run(engine, tmp_path, flags=flags, **RUN), tmp_path, *alone(False))


@pytest.mark.skipif(not launch.HAS_DEEPSPEED, reason="the deepspeed extra is not installed")
@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_deepspeeds_loss_scale_is_undone(tmp_path, alone, engine):
    fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    zero = {"stage": int(engine[-1]), "stage3_gather_16bit_weights_on_model_save": True}
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    config = {"fp16": fp16, "zero_optimization": zero, **automatic}
    outcome = worker.run(engine, tmp_path, fp16=True, deepspeed=config, **RUN)
    expected, _ = alone(False)
    for key in ("emo/step_size", "emo/skipped"):
        assert outcome.logged(key) == pytest.approx(expected.logged(key), rel=0.02)
    assert outcome.logged("grad_norm")[:3] == pytest.approx(expected.logged("grad_norm")[:3], rel=0.01)


def classify(folder):
    given = {"use_cpu": False, "per_device_train_batch_size": 8 // launch.world_size()}
    given["average_tokens_across_devices"] = False  # with which Trainer multiplies this loss by the number of processes
    made = tiny.trained(folder, net=tiny.classifier(), data=tiny.labelled(tiny.rows()), **given)
    return (
        launch.engine_of(made)[0],
        tiny.logged(made, "emo/base_lr") + tiny.logged(made, "emo/head_lr"),
        launch.whole_weights(made),
    )


@pytest.mark.parametrize("engine", launch.SHARDED)
def test_a_heads_rate_is_global_too(tmp_path, engine):
    name, rates, _ = launch.agreed(launch.launch(engine, classify, tmp_path))
    assert name == engine
    assert rates == pytest.approx(launch.launch("single", classify, tmp_path)[0][1], rel=1e-4)


@each_engine
def test_the_best_model_is_the_result(tmp_path, engine):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # so the first
    every = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}
    outcome = worker.run(engine, tmp_path, max_steps=10, **best, **every)
    assert outcome.eval_loss == next(entry["eval_loss"] for entry in outcome.history if "eval_loss" in entry)
    result, checkpoint = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("", "checkpoint-5"))
    assert torch.equal(tiny.weights(result), tiny.weights(checkpoint))


def stop_on_unlike_losses(folder):
    net, rank = Mean(), int(os.environ["RANK"])
    # The last rank's own loss is far too noisy ever to count as settled so soon.
    net.register_forward_hook(lambda _, __, out: {"loss": out["loss"] + rank * 0.4 * torch.rand(())})
    given = {"max_steps": 3000, "optim_args": "auto_stop=True", "logging_steps": 3000, "use_cpu": False}
    made = tiny.trained(folder, net=net, data=plateau_rows(), **given)
    return launch.engine_of(made), made.state.global_step, find_optimizer(made).stop_reason, launch.whole_weights(made)


def test_ranks_with_unlike_losses_stop_together(tmp_path):
    engine, step, reason, _ = launch.agreed(launch.launch("ddp", stop_on_unlike_losses, tmp_path))
    assert engine == ("ddp", launch.WORLD)
    assert step < 3000
    assert "settled" in reason


def going_back(folder):
    """The held-out losses at a snapshot, some steps later, and of the live and the averaged weights after a rewind."""
    losses, snapshots = [], []

    def act(state, control, **_):
        optimizer = find_optimizer(made)
        if state.global_step in (3, 6):
            losses.append(made.evaluate()["eval_loss"])
            snapshots.append(optimizer.snapshot())
        if state.global_step == 6:
            optimizer.train()
            optimizer.rewind(snapshots[0])
            with mock.patch.object(optimizer, "eval"):
                losses.append(made.evaluate()["eval_loss"])
            losses.append(made.evaluate()["eval_loss"])

    given = {"use_cpu": False, "learning_rate": 0.01, "max_steps": 7, "callbacks": [tiny.at("on_step_end", act)]}
    made = tiny.trainer(folder, tiny.model(lora=True), **given)
    made.train()
    return losses, launch.whole_weights(made)


@pytest.mark.parametrize("engine", [launch.SHARDED[0], *launch.SHARDED[2:]])
def test_going_back_reaches_the_model(tmp_path, engine):
    (early, late, *after), _ = launch.agreed(launch.launch(engine, going_back, tmp_path))
    assert after == [early, early] != [late, late]


def load_after_an_interruption(folder):
    made, other = interrupted(folder, use_cpu=False, learning_rate=0.01), tiny.model()
    made.model.load_state_dict(other.state_dict())
    made.save_model()
    return tiny.weights(made.model).tolist()


@pytest.mark.skipif(not launch.HAS_DEEPSPEED, reason="the deepspeed extra is not installed")
def test_zero_too_saves_what_is_loaded_after_an_interruption(tmp_path):
    launch.agreed(launch.launch("zero2", load_after_an_interruption, tmp_path))
    assert torch.equal(tiny.weights(reloaded(tmp_path, False)), tiny.weights(tiny.model()))


def t5(folder):
    net = tiny.t5()
    net.shared.weight.data *= 20  # as far above the other tensors as a pretrained T5's is
    data = [{**row, "labels": row["input_ids"]} for row in tiny.rows()]  # T5 gives each rank the mean of its own
    made = tiny.trained(folder, net=net, data=data, use_cpu=False, per_device_train_batch_size=8 // launch.world_size())
    assert len(set(find_optimizer(made).scales)) > 1
    return tiny.logged(made, "emo/step_size"), launch.whole_weights(made)


def test_a_sharded_t5_has_the_rate_scales_of_its_whole_tensors(tmp_path):
    alone, sharded = (launch.agreed(launch.launch(engine, t5, tmp_path)) for engine in ("single", "fsdp2"))
    torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=1e-4)
