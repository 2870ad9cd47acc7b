"""A plain PyTorch loop on a small noisy regression."""

import io

import torch

from hf_emonavi import EmoNavi


def network(dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).to(device, dtype)


def loss_at(net, step):
    generator = torch.Generator().manual_seed(step)
    inputs, noise = torch.randn(16, 5, generator=generator), torch.randn(16, 1, generator=generator)
    target = inputs.sum(1, keepdim=True) + 0.3 * noise
    like = next(net.parameters())
    return (net(inputs.to(like)) - target.to(like)).square().mean()


def train(net, optimizer, steps, scale=1.0):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss = scale * loss_at(net, step)
        loss.backward()
        optimizer.observe(loss)
        optimizer.step()


def run(steps, dtype=torch.float64, device="cpu", scale=1.0, cls=EmoNavi, **options):
    net = network(dtype, device)
    optimizer = cls(net.parameters(), **options)
    train(net, optimizer, steps, scale)
    return net, optimizer


def saved(net, optimizer):
    file = io.BytesIO()
    torch.save((net.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def assert_same_state(one, other):
    """Bit for bit, with dtypes."""
    assert one.state_dict()["param_groups"] == other.state_dict()["param_groups"]
    torch.testing.assert_close(one.state_dict()["state"], other.state_dict()["state"], rtol=0, atol=0)
