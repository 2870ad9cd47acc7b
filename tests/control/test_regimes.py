"""Problems on which a rule that reads the loss can go wrong, each beside AdamW at the best of three rates."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from hf_emonavi import EmoNavi

STEPS = 400
RATES = (3e-3, 1e-2, 3e-2)


def inputs(rows):
    return torch.randn(rows, 8)


def smooth(x):
    return (x[:, :1] * x[:, 1:2]).tanh() + 0.5 * x[:, 2:3]


def train(batch_at, loss_of, rate=None, outputs=1, steps=STEPS, seed=0, **options):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, outputs))
    optimizer = torch.optim.AdamW(net.parameters(), rate, fused=True) if rate else EmoNavi(net.parameters(), **options)
    for step in range(steps):
        optimizer.zero_grad()
        x, y = batch_at(step)
        loss = loss_of(net(x), y)
        loss.backward()
        if rate:
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = rate * min(10 * (step + 1) / steps, (1 - step / steps) / 0.9)
        else:
            optimizer.observe(loss)
        optimizer.step()
    if not rate:
        optimizer.eval()
    return net.requires_grad_(False)


def score(batch_at, rate=None, loss_of=functional.mse_loss, target=None, **settings):
    net, x = train(batch_at, loss_of, rate, **settings), inputs(2000)
    return float(loss_of(net(x), (target or noisy)(x)))


def best_adamw(batch_at, **settings):
    return min(score(batch_at, rate, **settings) for rate in RATES)


@pytest.fixture(scope="module")
def clean_adamw():
    return best_adamw(batches(noisy))


def noisy(x):
    return smooth(x) + 0.2 * torch.randn(len(x), 1)


def batches(target, rows=32):
    return lambda _: (x := inputs(rows), target(x))


@pytest.mark.parametrize("at", [0, 1, 3, 200])
def test_one_absurd_target_does_no_lasting_harm(clean_adamw, at):
    def spoilt(step):
        x, y = batches(noisy)(step)
        y[0] = 9999 if step == at else y[0]
        return x, y

    assert score(spoilt) < 1.2 * clean_adamw


def test_a_hard_source_after_an_easy_one_is_learnt_within_100_steps():
    def easy(x):
        return 0.1 * x[:, 3:4]

    def in_turn(step):
        return batches(easy if step < STEPS - 100 else noisy)(step)

    assert score(in_turn) < 1.2 * best_adamw(in_turn)


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e-2, 0), (1, 30)])
def test_targets_far_from_a_fresh_networks_outputs_are_learnt(scale, offset):
    def moved(x):
        return scale * noisy(x) + offset

    def mean(rate):
        return sum(score(batches(moved), rate, target=moved, steps=600, seed=seed) for seed in range(3)) / 3

    assert mean(None) < 1.2 * min(map(mean, RATES))


def test_a_likelihood_goes_on_improving_below_zero():
    def gaussian(found, y):
        return (found[:, 1:] + (found[:, :1] - y).square() * (-2 * found[:, 1:]).exp() / 2).mean()

    with warnings.catch_warnings(action="ignore"):
        ours = score(batches(noisy), loss_of=gaussian, outputs=2)
    assert ours < best_adamw(batches(noisy), loss_of=gaussian, outputs=2) + 0.1 < 0


def test_a_rare_class_keeps_its_share_of_the_odds():
    """The inputs say nothing, so the best answer is the class's share of the rows. Clipping at 1 would lower it."""

    def odds(**options):
        torch.manual_seed(0)
        body, head = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64)), nn.Linear(64, 2)
        optimizer = EmoNavi([{"params": body.parameters()}, {"params": head.parameters(), "head": True}], **options)
        for _ in range(600):
            optimizer.zero_grad()
            logits = head(body(1 + 0.1 * inputs(4)))
            (loss := functional.cross_entropy(logits, (torch.rand(4) < 0.1).long())).backward()
            optimizer.observe(loss)
            optimizer.step()
        optimizer.eval()
        return head(body(1 + 0.1 * inputs(100))).softmax(1)[:, 1].mean().item()

    assert odds() == pytest.approx(0.1, abs=0.025)
    assert odds(max_grad_norm=1) < 0.05


def test_bursts_of_wrong_targets_cost_less_than_they_cost_adamw_and_the_gain_is_why(clean_adamw):
    def spoilt(step):
        x, y = batches(noisy)(step)
        return x, (3 * torch.randn_like(y) + 2 if step % 50 in range(30, 40) else y)

    ours = score(spoilt)
    assert ours - score(batches(noisy)) < best_adamw(spoilt) - clean_adamw
    assert ours < score(spoilt, alpha=0)
