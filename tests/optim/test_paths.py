"""The fast paths against the reference, and the reference against torch's AdamW."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_emonavi import EmoNavi, EmoSens
from hf_emonavi.control import controller
from hf_emonavi.optim.backends import batched, gpu, native
from tests.devices import batches_of, each_path, on_each_fast_path
from tests.optim import loop
from tests.tiny import weights

shapes = st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=5)
options = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([None, 0.0, 0.03]),
        "weight_decay": st.sampled_from([0.0, 0.3]),
        "max_grad_norm": st.sampled_from([None, 0.5]),
        "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
        "average": st.booleans(),
        "bias_correction": st.booleans(),
    }
)


def run(shapes, dtypes, device, transposed, **options):
    torch.manual_seed(0)
    params = [torch.randn(shape).to(device, dtypes[i % len(dtypes)]) for i, shape in enumerate(shapes)]
    params = [(p.mT if transposed and p.ndim > 1 else p).requires_grad_() for p in params]
    optimizer = EmoNavi(params, **options)
    for step in range(8):
        for index, param in enumerate(params):
            param.grad = None if index and (index + step) % 4 == 0 else torch.randn(param.shape).to(param)
        optimizer.observe(2 / (1 + step))
        optimizer.step()
    return [{"weight": param.detach(), **optimizer.state[param]} for param in params], optimizer.telemetry()


@on_each_fast_path
@pytest.mark.parametrize(("dtypes", "tolerance"), [([torch.float64], 1e-11), ([torch.float32, torch.float64], 1e-4)])
@given(shapes=shapes, options=options, transposed=st.booleans(), batch=st.sampled_from([5, 64, 2**18]))
def test_each_path_equals_the_reference(dtypes, tolerance, path, device, shapes, options, transposed, batch):
    expected, expected_telemetry = run(shapes, dtypes, device, transposed, path="reference", **options)
    with batches_of(batch):
        actual, telemetry = run(shapes, dtypes, device, transposed, path=path, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert telemetry == pytest.approx(expected_telemetry, rel=tolerance)


LARGE = [(3, 33_001), (5,), (), (0,), (257, 129), (70_001,), (31, 7)]  # past the kernel's chunks, and ragged


@on_each_fast_path
@pytest.mark.parametrize(
    ("average", "beta1", "transposed"), [(False, 0.9, False), (True, 0.9, False), (True, 0, False), (True, 0.9, True)]
)
@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float32], [torch.float16, torch.bfloat16, torch.float32]])
def test_large_tensors_round_as_in_the_reference(dtypes, average, beta1, transposed, path, device):
    options = {"lr": 0.01, "weight_decay": 0.1, "average": average, "betas": (beta1, 0.999)}
    expected, _ = run(LARGE, dtypes, device, transposed, path="reference", **options)
    chunk = gpu.CHUNK if device == "cuda" else 2**15  # Triton's interpreter is slow with many programs
    with batches_of(40_000), mock.patch.object(gpu, "CHUNK", chunk):
        actual, _ = run(LARGE, dtypes, device, transposed, path=path, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        for name in theirs.keys() - {"step"}:
            one, other = ours[name].float(), theirs[name].float()
            size = other.abs().max().item() if other.numel() else 0
            # A last bit of float32 can tip a rounding to 16 bits the other way, but seldom.
            tipped = (one - other).abs() > 1e-5 * size
            assert tipped.sum() <= (0.003 * other.numel() + 1 if ours[name].itemsize == 2 else 0)
            torch.testing.assert_close(one, other, rtol=0, atol=size / 64)


@on_each_fast_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_filter_leaves_out_exactly_the_small_gradients(dtype, path, device):
    grad = torch.tensor([0.5, -0.01, 0.02, -0.3, 0.1] * 27)
    weight = torch.ones(len(grad), dtype=dtype, device=device, requires_grad=True)
    weight.grad = grad.to(device, dtype, copy=True)
    EmoSens([weight], lr=0.1, filter_threshold=0.5, max_grad_norm=None, path=path).step(lambda: 1.0)
    assert torch.equal(weight.detach().cpu() != 1, grad.abs() > 0.125)


@on_each_fast_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_path_asked_for_is_the_one_that_runs_on_aligned_tensors(dtype, path, device):
    backend = gpu if path == "triton" else native if path == "auto" and native.AVAILABLE else batched
    expected = run([(64, 40), (8,)], [dtype], device, False, path="reference")[1]
    with mock.patch.object(backend, "update", wraps=backend.update) as called:
        assert run([(64, 40), (8,)], [dtype], device, False, path=path)[1] == pytest.approx(expected, rel=1e-4)
    assert called.call_count >= 8


needs_kernel = pytest.mark.skipif(not native.AVAILABLE and "CI" not in os.environ, reason="installed with no compiler")


@needs_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_gives_the_same_bits_on_any_number_of_threads(dtype):
    results = []
    for threads in (1, 3):
        with mock.patch("torch.get_num_threads", return_value=threads):
            results.append(run(LARGE, [dtype], "cpu", False))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@needs_kernel
@pytest.mark.parametrize(("compiled", "path"), [(True, native), (False, batched)])
def test_the_fastest_path_at_hand_is_the_default(compiled, path):
    with (
        mock.patch.object(native, "AVAILABLE", compiled),
        mock.patch.object(path, "update", wraps=path.update) as called,
    ):
        _, optimizer = loop.run(2, torch.float32)
        assert optimizer.paths() == [path.PATH]
    assert called.call_count == 2


@needs_kernel
def test_the_kernel_is_not_given_a_parameter_that_outgrew_its_state():
    net, optimizer = loop.run(1, torch.float32)
    net[0].bias.data = torch.zeros(10**6)
    net[0].bias.grad = torch.ones(10**6)
    with pytest.raises(ValueError, match="size"):
        optimizer.step(lambda: 1.0)


CHANGES = {
    "none": lambda param, state: None,
    "no gradient": lambda param, state: setattr(param, "grad", None),
    "transposed gradient": lambda param, state: setattr(param, "grad", param.grad.mT),
    "transposed weight": lambda param, state: setattr(param, "data", param.data.mT),
    "moved weight": lambda param, state: setattr(param, "data", param.data.clone()),
    "moved moment": lambda param, state: state.update(exp_avg=state["exp_avg"].clone()),
    "cast moment": lambda param, state: state.update(exp_avg=state["exp_avg"].double()),
    "no average": lambda param, state: state.pop("average"),
    "older": lambda param, state: state.update(step=state["step"] + 3),
}


@given(changes=st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=4))
def test_the_kernel_follows_whatever_changes_between_steps(changes):
    def trained(path):
        torch.manual_seed(0)
        params = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
        optimizer = EmoNavi(params, lr=0.1, betas=(0.9, 0.999), path=path)
        for change in ("none", *changes, "none"):
            for param in params:
                param.grad = torch.randn(4, 4)
            CHANGES[change](params[1], optimizer.state[params[1]])
            optimizer.observe(1.0)
            optimizer.step()
        return params, optimizer.state_dict()["state"]

    torch.testing.assert_close(trained("auto"), trained("reference"))


@each_path
def test_state_follows_a_model_that_is_cast_between_steps(path):
    net, optimizer = loop.run(5, torch.bfloat16, path=path)
    loop.train(net.float(), optimizer, range(5, 10))
    torch.testing.assert_close(weights(net), weights(loop.run(10, torch.float32)[0]), rtol=0, atol=0.03)


def test_with_no_emotion_a_fixed_rate_is_clipped_adamw():
    ours, _ = loop.run(30, lr=0.01, alpha=0, weight_decay=0.1, betas=(0.8, 0.9), max_grad_norm=0.7, path="reference")
    theirs = loop.network()
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.01, weight_decay=0.1, betas=(0.8, 0.9))
    for step in range(30):
        optimizer.zero_grad()
        loop.loss_at(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.7)
        optimizer.step()
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-12)


@on_each_fast_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clipped_by_caller", [False, True])
def test_the_rule_hears_the_sums_of_the_gradient_before_clipping(clipped_by_caller, dtype, path, device):
    net, optimizer = loop.run(10, dtype, device, path=path, max_grad_norm=0.01)
    with optimizer.averaged():
        mean = weights(net).double()
    optimizer.zero_grad()
    loop.loss_at(net, 10).backward()
    g = torch.cat([param.grad.flatten() for param in net.parameters()]).double()
    slope = (g @ (weights(net).to(g) - mean.to(g))).item()
    optimizer.observe(1.0)
    assert float(optimizer.observed.norm) == pytest.approx(g.norm().item(), rel=1e-5)
    if clipped_by_caller:
        torch._foreach_mul_([param.grad for param in net.parameters()], 0.25)
    with mock.patch.object(controller, "learn", wraps=controller.learn) as learn:
        optimizer.step()
        optimizer.catch_up()
    sums = learn.call_args.args[2]
    assert (*sums.norms["body"], sums.l2, sums.slope) == pytest.approx(
        (g.abs().sum().item(), g.norm().item(), g.norm().item(), slope), rel=1e-4
    )
