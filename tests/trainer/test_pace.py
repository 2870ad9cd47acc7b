"""T5's tensors step in proportion to their size."""

import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from hf_emonavi import EmoNavi
from hf_emonavi.optim import groups
from hf_emonavi.trainer import find_optimizer
from hf_emonavi.trainer.roles import pretrained_in_proportion
from tests import tiny


def spread(net):
    net.get_input_embeddings().weight.data *= 20
    return net


@given(st.lists(st.floats(1e-6, 1e6) | st.sampled_from([0.0, math.inf, math.nan]), min_size=1), st.integers(-9, 9))
def test_paces_are_bounded_and_ordered_and_have_no_units(sizes, power):
    paces = groups.from_sizes(sizes)
    assert paces == groups.from_sizes([size * 2.0**power for size in sizes])
    ordered = [found for _, found in sorted(pair for pair in zip(sizes, paces, strict=True) if 0 < pair[0] < math.inf)]
    assert ordered == sorted(ordered)
    assert set(paces) <= {1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16}


def test_a_step_aims_at_the_same_fall_in_the_loss_whatever_the_paces():
    def fall(paced):
        weights = [torch.full((50,), size, dtype=torch.float64, requires_grad=True) for size in (0.25, 1, 8)]
        optimizer = EmoNavi(weights, paced=paced, average=False)
        optimizer.pace_by_size(weights)
        for _ in range(5):
            before = [weight.detach().clone() for weight in weights]
            for weight in weights:
                weight.grad = torch.full_like(weight, 100)
            optimizer.observe(1.0)
            optimizer.step()
        return [(old - new).sum().item() for old, new in zip(before, weights, strict=True)]

    small, middle, large = fall(True)
    assert (4 * small, large / 8) == pytest.approx((middle, middle))
    assert small + middle + large == pytest.approx(sum(fall(False)))


@pytest.mark.parametrize(
    ("options", "paced"),
    [
        ({}, True),
        ({"optim": "emolynx"}, True),
        ({"optim_args": "paced=False"}, False),
        ({"optim_args": "signed_loss=True"}, False),
        ({"learning_rate": 0.01}, False),
    ],
)
def test_under_trainer_the_embedding_outpaces_a_query(tmp_path, options, paced):
    net = tiny.t5().double()
    watched = net.shared.weight, net.encoder.block[0].layer[0].SelfAttention.q.weight
    watched[0].data *= 100
    watched[1].data /= 100
    before = [weight.detach().clone() for weight in watched]
    tiny.trained(tmp_path, net=net, max_steps=1, adam_epsilon=1e-16, **options)
    embedding, query = ((new - old).abs().max().item() for new, old in zip(watched, before, strict=True))
    assert embedding / query == pytest.approx(128 if paced else 1)


def test_other_models_adapters_and_fresh_heads_are_not_paced():
    adapted = get_peft_model(spread(tiny.t5()), LoraConfig(r=2, task_type="SEQ_2_SEQ_LM"))
    assert pretrained_in_proportion(tiny.model()) == pretrained_in_proportion(adapted) == []
    classifier = spread(tiny.t5(transformers.T5ForSequenceClassification))
    assert set(classifier.parameters()) - set(pretrained_in_proportion(classifier)) == set(
        classifier.classification_head.parameters()
    )


def test_a_resumed_run_keeps_the_paces_of_its_start(tmp_path):
    whole = tiny.trained(tmp_path, net=spread(tiny.t5()), save_strategy="steps", save_steps=3)
    resumed = tiny.trainer(tmp_path / "again", net=tiny.t5())
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert len(set(find_optimizer(resumed).scales)) > 1
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
