"""One contract for every member in the registry, in a plain loop."""

import math
from unittest import mock

import pytest
import torch

import hf_emonavi
from hf_emonavi.control.members import MEMBERS
from hf_emonavi.optim import CLASSES, state_bytes
from hf_emonavi.optim.backends import native
from tests.devices import batches_of, on_each_device
from tests.optim import loop
from tests.optim.loop import saved
from tests.tiny import weights

each_member = pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)
# With alpha=5, these take σ through every band that a member tells apart.
SWINGS = [1, 0.95, 0.9, 0.8, 0.7, 0.6, 0.4, 0.3, 0.6, 0.8, 1.0, 1.3, 2, 0.7, 0.6, 0.8]
ALL_STEPS = range(len(SWINGS))


def test_the_registry_is_public():
    assert {name: getattr(hf_emonavi, f"Emo{name.title()}") for name in MEMBERS} == CLASSES


@each_member
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_learns_with_no_rate(cls, dtype):
    net, optimizer = loop.run(300, dtype, cls=cls)
    with optimizer.averaged():
        assert sum(loop.loss_at(net, 1000 + step).item() for step in range(20)) / 20 < 0.3  # 0.09 is noise, from 5


def swing(cls, path, steps=ALL_STEPS, resumed=None, dtype=torch.float32, device="cpu", **options):
    torch.manual_seed(0)
    shapes = [(5, 7), (5, 7), (3, 1, 4), (6,), (), (), (37, 61), (2, 1500)]
    net = torch.nn.ParameterList(torch.randn(shape) for shape in shapes).to(device, dtype)
    optimizer = cls(net.parameters(), path=path, **{"lr": 0.01, "alpha": 5, "weight_decay": 0.1, **options})
    if resumed:
        net.load_state_dict(resumed[0])
        optimizer.load_state_dict(resumed[1])
    emotions = []
    for step in steps:
        torch.manual_seed(step)
        for param in net:
            param.grad = (0.1 * torch.randn(param.shape) * torch.randn(param.shape[:1] + (1,) * (param.ndim - 1))).to(
                param
            )
        optimizer.observe(SWINGS[step])
        optimizer.step()
        emotions.append(abs(optimizer.telemetry()["sigma"]))
    return net, optimizer, emotions


@on_each_device
@each_member
@pytest.mark.parametrize("options", [{}, {"preset": "paper", "average": True}])
@pytest.mark.parametrize("batch", [1000, 2**18])  # so that large tensors come in pieces, or whole
def test_the_default_path_equals_the_reference(cls, options, batch, device):
    if cls.member in ("sens", "airy", "cats"):
        options = {**options, "filter_threshold": 0.02 if cls.member == "airy" else 0.1}
    with batches_of(batch):
        net, optimizer, emotions = swing(cls, "auto", device=device, **options)
    expected_net, expected, _ = swing(cls, "reference", **options)
    assert {sum(emotion > edge for edge in (0.1, 0.2, 0.5, 0.6)) for emotion in emotions} >= {0, 1, 2, 4}
    torch.testing.assert_close(weights(net), weights(expected_net), rtol=0, atol=1e-5)
    states = (one.state_dict()["state"] for one in (optimizer, expected))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5, check_device=False)


@each_member
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [2, 9])
def test_resume_is_exact(cls, dtype, stop):
    first = swing(cls, "auto", range(stop), dtype=dtype, use_shadow=True)
    net, optimizer, _ = swing(cls, "auto", range(stop, len(SWINGS)), saved(*first[:2]), dtype)
    expected_net, expected, _ = swing(cls, "auto", dtype=dtype, use_shadow=True)
    assert torch.equal(weights(net), weights(expected_net))
    loop.assert_same_state(optimizer, expected)


@each_member
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_state_follows_a_model_that_is_cast_between_steps(cls, dtypes):
    net, optimizer = loop.run(3, dtypes[0], cls=cls)
    loop.train(net.to(dtypes[1]), optimizer, range(3, 5))
    held = [x for state in optimizer.state.values() for key, x in state.items() if key not in ("row", "column")]
    assert {x.dtype for x in held if torch.is_tensor(x)} == {dtypes[1]}


@pytest.mark.skipif(not native.AVAILABLE, reason="installed with no compiler")
@pytest.mark.parametrize(
    ("member", "paths"),
    {"clan": {"native"}, "sens": {"native"}, "fact": {"native", "fused"}, "lynx": {"fused"}}.items(),
)
def test_any_member_takes_the_kernel_where_its_direction_is_adams(member, paths):
    with mock.patch.object(native, "update", wraps=native.update) as called:
        _, optimizer = loop.run(1, torch.float32, cls=CLASSES[member])
    assert set(optimizer.paths()) == paths and called.called == ("native" in paths)


@each_member
def test_the_scale_of_the_loss_changes_nothing(cls):
    options = {"cls": cls, "eps": 1e-200, "max_grad_norm": None}
    options |= {"filter_threshold": 0} if cls.member in ("sens", "airy", "cats") else {}
    plain, scaled = (weights(loop.run(60, scale=scale, **options)[0]) for scale in (1, 2.0**-20))
    torch.testing.assert_close(scaled, plain, rtol=1e-9, atol=0)


@each_member
def test_a_bad_step_changes_nothing(cls):
    net, optimizer = loop.run(4, cls=cls)
    with pytest.warns(UserWarning, match="left out"):
        optimizer.step(lambda: math.nan)
    loop.train(net, optimizer, range(4, 8))
    assert torch.equal(weights(net), weights(loop.run(8, cls=cls)[0]))


@pytest.mark.parametrize(
    ("member", "size"),
    {"navi": 8, "fact": 0, "lynx": 4, "clan": 12, "zeal": 4, "neco": 4, "sens": 12, "airy": 0, "cats": 4}.items(),
)
def test_bytes_of_state_per_parameter(member, size):
    weight = torch.ones(200, 200, requires_grad=True)
    optimizer = CLASSES[member]([weight])
    weight.grad = torch.ones_like(weight)
    optimizer.step(lambda: 1.0)
    held = sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value))
    assert held / weight.numel() == pytest.approx(size, abs=0.05)


@each_member
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"lr": 0.01}), (torch.float16, {"use_shadow": True, "average": False})],
)
def test_state_bytes_is_what_a_run_through_every_band_of_sigma_holds(cls, lora, dtype, options):
    weight = torch.ones(128, 128, dtype=dtype, requires_grad=True)
    optimizer = cls([("lora_A" if lora else "dense", weight)], alpha=5, **options)
    for loss in SWINGS:
        weight.grad = torch.ones_like(weight)
        optimizer.observe(loss)
        optimizer.step()
    held = sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value))
    assert state_bytes(optimizer.options, lora, dtype.itemsize) == pytest.approx(held / weight.numel(), abs=0.07)


def test_decoupled_decay_does_not_depend_on_the_first_rate():
    weight = torch.ones(1, requires_grad=True)
    optimizer = hf_emonavi.EmoLynx([weight], lr=0.02, weight_decay=0.25, decoupled_weight_decay=True)
    optimizer.param_groups[0]["lr"] = 0.01
    weight.grad = torch.zeros(1)
    optimizer.step(lambda: 1.0)
    assert weight.item() == pytest.approx(1 - 0.25 / 2)


def test_amsgrad_is_torchs():
    ours, _ = loop.run(40, lr=0.05, alpha=0, betas=(0.8, 0.5), max_grad_norm=None, amsgrad=True)
    theirs = loop.network()
    optimizer = torch.optim.Adam(theirs.parameters(), lr=0.05, betas=(0.8, 0.5), amsgrad=True)
    for step in range(40):
        optimizer.zero_grad()
        loop.loss_at(theirs, step).backward()
        optimizer.step()
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-12)


def test_options_and_state_of_another_member_are_refused():
    net, optimizer = loop.run(1)
    with pytest.raises(ValueError, match="saved by emonavi"):
        hf_emonavi.EmoLynx(net.parameters()).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="no effect on emolynx"):
        hf_emonavi.EmoLynx(net.parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="needs an lr"):
        hf_emonavi.EmoLynx(net.parameters(), decoupled_weight_decay=True)
