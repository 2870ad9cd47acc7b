"""The name, and the rule for the rate."""

import copy
import dataclasses
import importlib
import json
import logging
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import HfArgumentParser, Trainer, TrainingArguments

import hf_emonavi
from hf_emonavi import EmoNavi, EmoNaviTrainer
from hf_emonavi.trainer import find_optimizer, mark_as_set, resolve
from hf_emonavi.trainer.patches import OVERRIDES, PATCHES
from hf_emonavi.trainer.settings import parse_optim_args
from tests import tiny


def test_the_name_survives_parsing_and_copying(tmp_path):
    importlib.reload(hf_emonavi)
    flags = ["--output_dir", str(tmp_path), "--optim", "emonavi"]
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
    assert json.loads(args.to_json_string())["optim"] == "emonavi"
    assert copy.deepcopy(args).optim == dataclasses.replace(args).optim == "emonavi"


def test_saved_arguments_load_without_this_package(tmp_path):
    args = tiny.trained(tmp_path, max_steps=1).args
    mark_as_set(args, ["learning_rate"])
    assert not any("hf_emonavi" in str(value) for _, value, _ in pickletools.genops(pickle.dumps(args)))
    assert type(pickle.loads(pickle.dumps(args)).optim) is str


def test_other_optimizers_train_as_without_the_package(tmp_path, monkeypatch):
    def run():
        made = tiny.trainer(tmp_path, tiny.model(dropout=0.1), optim="adamw_torch", eval_strategy="steps", eval_steps=2)
        made.train()
        return (
            tiny.weights(made.model).tolist(),
            [sorted(entry) for entry in made.state.log_history],
            sorted(vars(made)),
        )

    wrapped = run()
    for name in ("create_optimizer", "train"):
        monkeypatch.setattr(Trainer, name, getattr(Trainer, name).__wrapped__)
    monkeypatch.setattr(
        Trainer, "get_optimizer_cls_and_kwargs", staticmethod(Trainer.get_optimizer_cls_and_kwargs.__wrapped__)
    )
    assert run() == wrapped


def test_the_arguments_are_left_as_they_were(tmp_path):
    args = tiny.arguments(tmp_path, optim="adamw_torch_fused", optim_args="preset=paper")
    before = args.to_dict()
    trainer = EmoNaviTrainer(tiny.model(), args, train_dataset=tiny.rows())
    trainer.train()
    trainer.create_model_card()
    assert args.to_dict() == before
    assert trainer.args.to_dict() == {**before, "optim": "emonavi"}


LINEAR = [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("given", "rate", "factors", "line"),
    [
        ({}, None, [1] * 4, "automatic rate; schedule: none"),
        ({"learning_rate": 1e-3}, 1e-3, LINEAR, "fixed rate 0.001 times the gain; schedule: linear"),
        ({"optim_args": "lr=5e-5"}, 5e-5, LINEAR, "fixed rate 5e-05"),
        ({"learning_rate": 1e-3, "optim_args": "lr=auto"}, None, [1] * 4, "automatic rate; schedule: none"),
        ({"warmup_steps": 2}, None, [0, 0.5, 1, 1], "schedule: constant_with_warmup"),
        ({"warmup_steps": 0.5}, None, [0, 0.5, 1, 1], "schedule: constant_with_warmup"),
        ({"lr_scheduler_type": "cosine"}, None, [1, 0.8535534, 0.5, 0.1464466], "automatic rate; schedule: cosine"),
        ({"optim_args": "keep_schedule=True"}, None, LINEAR, "automatic rate; schedule: linear"),
        ({"optim_args": "preset=paper"}, 1e-3, [1] * 4, "fixed rate 0.001 times the gain; schedule: none"),
        ({"optim_args": "preset=paper", "learning_rate": 0.01}, 0.01, LINEAR, "schedule: linear"),
    ],
)
def test_the_rule_for_the_rate(tmp_path, caplog, given, rate, factors, line):
    found = []
    record = tiny.at(
        "on_step_end", lambda *_, **__: found.append(find_optimizer(made).control.rate.groups["body"].value)
    )
    made = tiny.trainer(tmp_path, max_steps=4, callbacks=[record], **given)
    with caplog.at_level(logging.WARNING, "hf_emonavi"):
        made.train()
    expected = [factor * (rate or automatic) for factor, automatic in zip(factors, found, strict=True)]
    assert tiny.logged(made, "emo/base_lr") == pytest.approx(expected)
    (message,) = (record.message for record in caplog.records if record.name == "hf_emonavi")
    assert line in message
    assert ("Delete learning_rate" in message) == (given.keys() == {"learning_rate"})


def test_marked_arguments_count_as_set(tmp_path):
    args = tiny.arguments(tmp_path)
    mark_as_set(args, ["lr_scheduler_type"])
    assert (resolve(args).options.lr, resolve(args).drop_schedule) == (None, False)
    mark_as_set(args, ["learning_rate"])
    assert resolve(args).options.lr == 5e-5


@pytest.mark.parametrize(
    ("given", "betas", "eps", "decay", "clip"),
    [
        (
            {"adam_beta2": 0.9, "adam_epsilon": 1e-6, "weight_decay": 0.1, "max_grad_norm": 0},
            (0.0, 0.9),
            1e-6,
            0.1,
            None,
        ),
        ({"optim_args": "betas=(0.5, 0.6), weight_decay=0.2,max_grad_norm=3"}, (0.5, 0.6), 1e-8, 0.2, 3),
        ({"optim_args": "preset=paper"}, (0.9, 0.999), 1e-8, 0.01, None),
        ({"optim_args": "preset='paper'", "max_grad_norm": 2, "weight_decay": 0.3}, (0.9, 0.999), 1e-8, 0.3, 2),
    ],
)
def test_arguments_keep_their_meaning(tmp_path, given, betas, eps, decay, clip):
    made = tiny.trainer(tmp_path, max_steps=1, **given)
    made.create_optimizer()
    made.train()
    optimizer = find_optimizer(made)
    groups = [(group["betas"], group["eps"], group["weight_decay"]) for group in optimizer.param_groups]
    assert groups == [(betas, eps, decay), (betas, eps, 0)]
    assert optimizer.options.max_grad_norm == clip


numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.one_of(st.none(), st.booleans(), st.integers(), numbers, st.tuples(numbers, numbers), st.text(max_size=9))


@given(st.dictionaries(st.sampled_from(["lr", "betas", "alpha", "signal", "auto_stop"]), values))
def test_optim_args_keep_their_types(options):
    assert repr(parse_optim_args(", ".join(f"{name}={value!r}" for name, value in options.items()))) == repr(options)


def test_optim_args_as_typed_in_a_shell_or_yaml():
    assert parse_optim_args(" use_shadow=false,lr=auto ,max_grad_norm=null,\n") == {
        "use_shadow": False,
        "lr": "auto",
        "max_grad_norm": None,
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optim_args": "alhpa=1"}, "Did you mean 'alpha'"),
        ({"optim_args": "autostop=True"}, "Did you mean 'auto_stop'"),
        ({"optim_args": "auto_stop=yes"}, "True or False"),
        ({"optim_args": "alpha"}, "name=value"),
        ({"optim_args": "betas=0.9,0.99"}, "name=value"),
        ({"optim_args": "alpha=print(1)"}, "name=value"),
        ({"optim_args": "alpha=1)(lr=2"}, "name=value"),
        ({"optim_args": "alpha=" + "(" * 900 + ")" * 900}, "name=value"),
        ({"optim_args": "alpha=1,alpha=2"}, "twice"),
        ({"optim_args": "alpha=1," * 999}, "limit"),
        ({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-6}}, "min_lr_rate"),
    ],
)
def test_bad_settings_are_named(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        tiny.trained(tmp_path, **given)


def test_every_way_in_gives_the_same_weights(tmp_path):
    expected = tiny.weights(tiny.trained(tmp_path).model)
    stock = {"optim": "adamw_torch_fused"}
    net = tiny.model()
    ways = [
        tiny.trainer(tmp_path, cls=EmoNaviTrainer, **stock),
        tiny.trainer(tmp_path, net, optimizers=(EmoNavi(net.parameters()), None), **stock),
        Trainer(
            tiny.model(),
            tiny.arguments(tmp_path, **stock),
            train_dataset=tiny.rows(),
            optimizer_cls_and_kwargs=(EmoNavi, {}),
        ),
        Trainer(model_init=lambda: tiny.model(), args=tiny.arguments(tmp_path), train_dataset=tiny.rows()),
    ]
    for way in ways:
        way.train()
        torch.testing.assert_close(tiny.weights(way.model), expected)
    assert torch.equal(tiny.weights(ways[0].model), expected)


def test_the_subclass_says_when_it_overrides_another_optimizer(tmp_path):
    with pytest.warns(UserWarning, match="not optim='sgd'"):
        assert find_optimizer(tiny.trained(tmp_path, cls=EmoNaviTrainer, optim="sgd"))


def test_an_optimizer_that_would_replace_ours_or_ignore_optim_args_is_refused(tmp_path):
    net = tiny.model()
    with pytest.raises(ValueError, match="optimizers="):
        tiny.trained(tmp_path, net=net, optimizers=(torch.optim.SGD(net.parameters()), None))
    with pytest.raises(ValueError, match="optim_args sets alpha"):
        tiny.trained(tmp_path, net=net, optimizers=(EmoNavi(net.parameters()), None), optim_args="alpha=2")
    assert torch.equal(tiny.weights(net), tiny.weights(tiny.model()))


@pytest.mark.parametrize(("given", "rate"), [({}, "automatic"), ({"optim_args": "preset=paper"}, "0.001")])
def test_the_model_card_shows_what_was_used(tmp_path, given, rate):
    made = tiny.trained(tmp_path, **given)
    made.create_model_card()
    made.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert card.count("## Optimizer: EmoNAVI") == 1
    assert f"- learning_rate: {rate}\n" in card
    assert "- lr_scheduler_type: constant\n" in card


@pytest.mark.parametrize("copied", [lambda args: args, copy.deepcopy, lambda args: pickle.loads(pickle.dumps(args))])
def test_a_typed_value_counts_even_if_it_equals_the_default(tmp_path, copied):
    typed, untyped = (copied(tiny.arguments(tmp_path, **given)) for given in ({"learning_rate": 5e-5}, {}))
    assert (resolve(typed).options.lr, resolve(untyped).options.lr) == (5e-5, None)
    for typed, betas in (({"adam_beta1": 0.9}, (0.9, 0.99)), ({"adam_beta2": 0.999}, (0.9, 0.999)), ({}, (0.9, 0.99))):
        assert resolve(copied(tiny.arguments(tmp_path, optim="emolynx", **typed))).options.betas == betas


def test_a_rate_counts_if_it_is_assigned_later_but_not_if_a_parser_or_set_optimizer_filled_it_in(tmp_path):
    assigned = tiny.arguments(tmp_path)
    assigned.learning_rate = 5e-5
    parse = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses
    made = [assigned, *(parse(["--optim", "emonavi", *flags])[0] for flags in (["--learning_rate", "5e-5"], []))]
    made.append(tiny.arguments(tmp_path).set_optimizer("emonavi"))
    assert [resolve(args).options.lr for args in made] == [5e-5, 5e-5, None, None]


def test_the_docs_list_every_wrapped_method():
    table = (
        (Path(__file__).parents[2] / "docs/guides/trainer.md")
        .read_text(encoding="utf-8")
        .partition("| When | Method")[2]
    )
    listed = [name for row in table.splitlines()[2:] for name in re.findall(r"`(.+?)`", row.split("|")[2])]
    assert sorted(listed) == sorted(
        [*PATCHES, *OVERRIDES, "TrainingArguments.__post_init__", "accelerator.backward", "accelerator.prepare"]
    )


@pytest.mark.parametrize("limit", ["auto", None, -1.0])
def test_an_argument_that_trainer_cannot_clip_to_is_refused(tmp_path, limit):
    with pytest.raises(ValueError, match="Give 0 for no clipping, or leave it out"):
        resolve(tiny.arguments(tmp_path, max_grad_norm=limit))


@pytest.mark.parametrize(("then", "expected"), [({}, 0.5), ({"max_grad_norm": 1.0}, 1.0)])
def test_a_resumed_run_keeps_its_clipping_unless_another_is_given(tmp_path, then, expected):
    tiny.trained(tmp_path, max_steps=2, save_strategy="steps", save_steps=2, max_grad_norm=0.5)
    made = tiny.trainer(tmp_path, max_steps=3, **then)
    made.train(resume_from_checkpoint=True)
    assert find_optimizer(made).options.max_grad_norm == expected
