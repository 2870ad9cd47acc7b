"""A classifier's output layer and its own rate."""

import pytest
import torch
import transformers

from hf_emonavi import EmoNavi
from hf_emonavi.trainer import find_optimizer, head
from tests import tiny

SMALL = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def names(model):
    found = set(layer.parameters()) if (layer := head.output_layer(model)) else set()
    return sorted(name for name, param in model.named_parameters() if param in found)


@pytest.mark.parametrize(
    ("kind", "task", "layer"),
    [
        ("bert", "SequenceClassification", "classifier"),
        ("distilbert", "SequenceClassification", "classifier"),
        ("roberta", "SequenceClassification", "classifier.out_proj"),
        ("bert", "TokenClassification", "classifier"),
        ("bert", "QuestionAnswering", "qa_outputs"),
        ("bert", "MaskedLM", None),
        ("gpt2", "CausalLM", None),
    ],
)
def test_which_layer_is_the_head(kind, task, layer):
    model = getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(kind, **SMALL))
    assert names(model) == ([f"{layer}.bias", f"{layer}.weight"] if layer else [])


def test_under_peft_it_is_the_trained_copy():
    assert names(tiny.classifier(lora=True)) == ["base_model.model.score.modules_to_save.default.weight"]


@pytest.mark.parametrize(
    ("given", "own_rate"),
    [({}, True), ({"optim_args": "head_rate=False, average=False"}, False), ({"learning_rate": 0.01}, False)],
)
def test_the_head_moves_by_the_rate_that_is_logged_for_it(tmp_path, given, own_rate):
    net, seen = tiny.classifier().double(), []
    note = tiny.at("on_step_end", lambda *_, **__: seen.append([w.detach().clone() for w in watched]))
    watched, given = (net.score.weight, net.model.norm.weight), {"adam_beta1": 0, "adam_beta2": 0, **given}  # signs
    made = tiny.trained(
        tmp_path, net=net, data=tiny.labelled(tiny.rows()), max_steps=8, adam_epsilon=1e-16, callbacks=[note], **given
    )
    moved = [
        (new - old).abs().max().item() / tiny.logged(made, "emo/gain")[-1] for old, new in zip(*seen[-2:], strict=True)
    ]
    assert moved == pytest.approx([tiny.logged(made, f"emo/{key}_lr")[-1] for key in ("head", "base")])
    assert (moved[0] != pytest.approx(moved[1])) == own_rate


def test_a_head_that_trains_alone_is_no_special_case(tmp_path):
    net = tiny.classifier()
    net.model.requires_grad_(False)
    made = tiny.trained(tmp_path, net=net, data=tiny.labelled(tiny.rows()))
    assert "head_lr" not in find_optimizer(made).telemetry()
    assert not torch.equal(net.score.weight, tiny.classifier().score.weight)


def test_the_rule_knows_the_number_of_classes_under_trainer_in_a_plain_loop_and_in_a_new_stage(tmp_path):
    model = tiny.classifier()
    expected = model.config.num_labels
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, optim="emonavi"))
    plain = EmoNavi([{"params": model.base_model.parameters()}, {"params": model.score.parameters(), "head": True}])
    for optimizer in (trainer.create_optimizer(), plain):
        assert optimizer.control.rate.classes == expected
        optimizer.restart()
        assert optimizer.control.rate.classes == expected


def many_classes(classes):
    config = tiny.classifier().config
    config.num_labels = classes
    return transformers.LlamaForSequenceClassification(config)


@pytest.mark.parametrize(("classes", "matrix"), [(31, False), (32, True), (256, True), (257, False)])
def test_a_head_with_many_classes_takes_the_matrix_direction(tmp_path, classes, matrix):
    made = tiny.trained(tmp_path, net=many_classes(classes), data=tiny.labelled(tiny.rows()), max_steps=2)
    assert ("column_sq" in find_optimizer(made).state[made.model.score.weight]) == matrix


@pytest.mark.parametrize("saved_with", [range(0), range(32, 257)], ids=["adam", "matrix"])
def test_a_resumed_head_keeps_its_direction(tmp_path, monkeypatch, saved_with):
    given = {"data": tiny.labelled(tiny.rows()), "max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    with monkeypatch.context() as patch:
        patch.setattr("hf_emonavi.optim.groups.MATRIX_CLASSES", saved_with)
        whole = tiny.trained(tmp_path, net=many_classes(40), **given)
    resumed = tiny.trainer(tmp_path / "resumed", net=many_classes(40), **given)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert torch.equal(resumed.model.score.weight, whole.model.score.weight)
