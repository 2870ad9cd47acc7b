"""Tangents against finite differences of the real optimizer."""

import gc

import pytest
import torch

from hf_emonavi import EmoNavi
from hf_emonavi.optim import CLASSES
from hf_emonavi.tangent import trace

torch.manual_seed(0)
INPUTS, TARGETS, FROZEN = (torch.randn(shape, dtype=torch.float64) for shape in ((24, 4), (24, 3), (3, 4)))
# As in LoRA, b starts at 0, so the gradient of a, and its second moment, are exactly 0 on the first step.
START = {"a": torch.randn(2, 4, dtype=torch.float64), "b": torch.zeros(3, 2, dtype=torch.float64)}
START |= {"bias": torch.ones(3, dtype=torch.float64), "unused": torch.ones(2, dtype=torch.float64)}
DIRECTION = {"a": torch.randn(2, 4, dtype=torch.float64), "bias": torch.randn(3, dtype=torch.float64)}
STEPS, EPOCH = 30, 6


def loss_of(params, step):
    rows = slice(step % EPOCH * 4, step % EPOCH * 4 + 4)
    outputs = torch.nn.functional.silu(INPUTS[rows] @ (FROZEN + params["b"] @ params["a"]).T) + params["bias"]
    return (outputs - TARGETS[rows]).square().mean()


def real_run(wrt, nudge, member="navi", head=(), **options):
    moved = {name: nudge * DIRECTION[name] for name in DIRECTION} if isinstance(wrt, dict) else {}
    params = {name: (start + moved.get(name, 0)).requires_grad_() for name, start in START.items()}
    if wrt == "alpha":
        options["alpha"] = CLASSES[member](params.values(), **options).options.alpha + nudge
    optimizer = CLASSES[member]([{"params": [p], "head": name in head} for name, p in params.items()], **options)
    for group in optimizer.param_groups:
        if wrt in ("lr", "weight_decay"):
            group[wrt] += nudge
        group["betas"] = tuple(beta + nudge * (wrt == f"beta{n}") for n, beta in enumerate(group["betas"], 1))
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.set_epoch(step // EPOCH)
        loss = loss_of(params, step)
        loss.backward()
        optimizer.observe(loss)
        optimizer.step()
    optimizer.eval()
    return flat(params)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()])


def assert_matches(wrt, **options):
    result = trace(loss_of, START, steps=STEPS, wrt=wrt, epoch_steps=EPOCH, **options)
    torch.testing.assert_close(flat(result.value), real_run(wrt, 0, **options), rtol=0, atol=1e-9)
    expected = (real_run(wrt, 1e-7, **options) - real_run(wrt, -1e-7, **options)) / 2e-7
    assert expected.norm() > 1e-3
    assert (flat(result.tangent) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("options", [{}, {"lr": 0.02}, {"preset": "paper", "lr": 0.01}], ids=str)
@pytest.mark.parametrize("wrt", ["lr", "alpha", "beta1", "beta2", "weight_decay", DIRECTION], ids=lambda w: str(w)[:12])
def test_by_each_setting(wrt, options, monkeypatch):
    if wrt == "alpha":  # the gain answers only a rising loss
        monkeypatch.setitem(globals(), "loss_of", lambda w, step, calm=loss_of: calm(w, step) * (1 + 9 * (step >= 16)))
    if wrt == "beta1":  # a central difference needs room on both sides
        options = {**options, "betas": (0.5, 0.999)}
    assert_matches(wrt, **options)


@pytest.mark.parametrize("member", CLASSES)
def test_each_member_with_the_shadow(member):
    assert_matches("lr", member=member, preset="paper", lr=0.01, alpha=2, use_shadow=True)


@pytest.mark.parametrize("options", [{"head": ["bias"]}, {"amsgrad": True}, {"average": False}], ids=str)
def test_other_options(options):
    assert_matches("lr", **options)


def test_memory_does_not_grow_with_the_steps():
    alive = []

    def count(run):
        assert not any(weight.requires_grad for weight in run.weights.values())
        if run.control.steps in (30, 70):
            gc.collect()
            alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    trace(loss_of, START, steps=70, watch=count)
    assert alive[1] <= alive[0] + 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"wrt": "rate"}, "wrt must be"),
        ({"wrt": {"c": START["a"]}}, "'c'"),
        ({"steps": 0}, "steps"),
        ({"alhpa": 1}, "alpha"),
    ],
)
def test_bad_arguments_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        trace(loss_of, START, **{"steps": 3, **given})


@pytest.mark.parametrize("wrt", ["lr", "weight_decay"])
def test_through_the_matrix_direction(wrt):
    torch.manual_seed(0)
    inputs, targets = torch.randn(2, 12, 8, 5, dtype=torch.float64)
    start = {"x.lora_A": torch.randn(2, 5).double(), "x.lora_B": torch.zeros(5, 2).double()}

    def loss_of(weights, step):
        return (inputs[step] @ weights["x.lora_A"].T @ weights["x.lora_B"].T - targets[step]).square().mean()

    def trained(shift):
        weights = {name: weight.clone().requires_grad_() for name, weight in start.items()}
        optimizer = EmoNavi(weights.items(), **{**options, wrt: options[wrt] + shift})
        for step in range(6):
            optimizer.zero_grad()
            (loss := loss_of(weights, step)).backward()
            optimizer.step(lambda loss=loss: loss)
        optimizer.eval()
        assert optimizer.uses_matrix_direction()
        return {name: weight.detach() for name, weight in weights.items()}

    options = {"lr": 0.05, "weight_decay": 0.1, "direction": "matrix"}
    traced, higher, lower = trace(loss_of, start, 6, wrt, **options), trained(1e-6), trained(-1e-6)
    torch.testing.assert_close(traced.value, trained(0))
    expected = {name: (higher[name] - lower[name]) / 2e-6 for name in start}
    torch.testing.assert_close(traced.tangent, expected, rtol=1e-4, atol=1e-6)
