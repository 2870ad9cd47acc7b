"""The averaged weights are what users see, and looking at them changes nothing."""

import pytest
import torch
from transformers import EarlyStoppingCallback, GPTNeoXConfig, GPTNeoXForCausalLM

from hf_emonavi.trainer import find_optimizer
from tests import tiny
from tests.support.trainers import interrupted, reloaded


def evaluations(made):
    return {entry["step"]: entry["eval_loss"] for entry in made.state.log_history if "eval_loss" in entry}


def test_the_model_is_left_with_the_average(tmp_path):
    path = []
    made = tiny.trained(
        tmp_path, callbacks=[tiny.at("on_step_end", lambda *_, model, **__: path.append(tiny.weights(model)))]
    )
    mean = 0
    for step, live in enumerate(path, 1):
        mean += 9 / (step + 8) * (live - mean)
    torch.testing.assert_close(tiny.weights(made.model), mean)
    assert (mean - path[-1]).abs().max() > 1e-4


@pytest.mark.parametrize("lora", [False, True])
def test_saved_models_give_the_reported_loss(tmp_path, lora):
    evaluated = tiny.trained(tmp_path, net=tiny.model(lora), max_steps=20, eval_strategy="steps", eval_steps=10)
    saving = tiny.trained(tmp_path, net=tiny.model(lora), max_steps=20, save_strategy="steps", save_steps=10)
    saving.save_model(tmp_path / "final")
    for step, folder in [(10, "checkpoint-10"), (20, "checkpoint-20"), (20, "final")]:
        assert tiny.held_out_loss(reloaded(tmp_path / folder, lora)) == pytest.approx(
            evaluations(evaluated)[step], abs=1e-6
        )


def test_save_model_after_an_interruption_saves_the_average(tmp_path):
    def interrupt(state, control, **_):
        if state.global_step == 6:
            raise KeyboardInterrupt

    made = tiny.trainer(tmp_path, max_steps=50, callbacks=[tiny.at("on_step_end", interrupt)])
    with pytest.raises(KeyboardInterrupt):
        made.train()
    made.save_model()
    assert torch.equal(tiny.weights(reloaded(tmp_path, False)), tiny.weights(tiny.trained(tmp_path).model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_evaluating_and_saving_do_not_change_training(tmp_path, dtype):
    busy = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "save_strategy": "steps", "save_steps": 3}
    one, other = (
        tiny.trained(tmp_path, net=tiny.model(False, dtype, 0.2), max_steps=10, **given) for given in ({}, busy)
    )
    assert torch.equal(tiny.weights(one.model), tiny.weights(other.model))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("callbacks", [[], [EarlyStoppingCallback]])
def test_the_best_model_stays_loaded(tmp_path, lora, callbacks):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # so the first
    every = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}
    made = tiny.trained(tmp_path, net=tiny.model(lora), max_steps=17, callbacks=callbacks, **best, **every)
    assert made.state.best_global_step == 5 < made.state.global_step
    assert made.evaluate()["eval_loss"] == pytest.approx(evaluations(made)[5], abs=1e-6)


def test_a_model_that_renames_tensors_as_it_is_saved_comes_back_whole(tmp_path):
    def run(folder, resume=None, **given):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=tiny.VOCAB, **sizes)).save_pretrained(tmp_path / "base")
        every = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
        made = tiny.trainer(tmp_path / folder, reloaded(tmp_path / "base", False), max_steps=20, **every, **given)
        made.train(resume_from_checkpoint=resume)
        return tiny.weights(made.model)

    first = tmp_path / "straight" / "checkpoint-10"
    assert torch.equal(run("straight"), run("resumed", str(first)))
    best = run("best", load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    assert torch.equal(best, tiny.weights(reloaded(first, False)))


def test_training_again_begins_a_stage_from_what_the_model_holds(tmp_path):
    starts = []
    made = tiny.trained(tmp_path)
    with torch.no_grad():
        made.model.lm_head.weight.mul_(2)
    held = tiny.weights(made.model)
    made.add_callback(tiny.at("on_pre_optimizer_step", lambda *_, model, **__: starts.append(tiny.weights(model))))
    made.train()
    assert torch.equal(starts[0], held)
    assert tiny.logged(made, "emo/sigma")[0] == 0
    assert {state["step"] for state in find_optimizer(made).state.values()} == {12}


def test_an_interrupted_trainer_resumes_itself_exactly(tmp_path):
    def interrupt(state, control, **_):
        if state.global_step == 5 and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    interrupted = []
    made = tiny.trainer(tmp_path, save_strategy="steps", save_steps=3, callbacks=[tiny.at("on_step_end", interrupt)])
    with pytest.raises(KeyboardInterrupt):
        made.train()
    made.train(resume_from_checkpoint=True)
    assert torch.equal(tiny.weights(made.model), tiny.weights(tiny.trained(tmp_path).model))


def test_weights_that_are_loaded_after_an_interruption_are_the_ones_evaluated_and_saved(tmp_path):
    made, other = interrupted(tmp_path), tiny.model()
    made.model.load_state_dict(other.state_dict())
    assert made.evaluate()["eval_loss"] == pytest.approx(tiny.held_out_loss(other), abs=1e-6)
    made.save_model()
    assert torch.equal(tiny.weights(reloaded(tmp_path, False)), tiny.weights(other))
