"""The optimizer under torch.distributed, with no Trainer."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_emonavi import EmoNavi
from hf_emonavi.optim.sharding.dtensor import whole
from tests import launch
from tests.optim import loop

pytestmark = pytest.mark.processes


def train(net, batches):
    """`batches(step)` are the numbers of the batches that this process takes in a step."""
    optimizer = EmoNavi(net.parameters())
    for step in range(20):
        optimizer.zero_grad()
        loss = torch.stack([loop.loss_at(net, batch) for batch in batches(step)]).mean()
        loss.backward()
        optimizer.observe(loss)
        optimizer.step()
    with torch.no_grad():
        live = loop.loss_at(net, 99).item()
        with optimizer.averaged(net):
            mean = loop.loss_at(net, 99).item()
        assert loop.loss_at(net, 99).item() == live
    return optimizer, [optimizer.telemetry()["step_size"], live, mean]


def partly_sharded():
    rank, device = int(os.environ["RANK"]), "cuda" if launch.ON_GPU else "cpu"
    dist.init_process_group("nccl" if launch.ON_GPU else "gloo")
    mesh = init_device_mesh(device, (launch.WORLD,))
    net = loop.network(device=device)
    fully_shard(net[2], mesh=mesh, reshard_after_forward=False)  # it has one row, so one rank's shard is empty
    for param in net[0].parameters():  # these are replicated, as under DDP
        param.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(launch.WORLD)) and None)
    if launch.WORLD > 1:
        with pytest.raises(ValueError, match=r"averaged\(model\)"), EmoNavi(net.parameters()).averaged():
            pass
    optimizer, results = train(net, lambda step: [launch.WORLD * step + rank])
    return optimizer.control, results, net[0].weight.tolist(), factors(mesh)


def test_replicated_tensors_count_once_and_sharded_ones_are_summed():
    _, results, _, sharded_factors = launch.agreed(launch.launch("ddp", partly_sharded))
    _, expected = train(loop.network(), lambda step: range(launch.WORLD * step, launch.WORLD * (step + 1)))
    assert results == pytest.approx(expected, rel=1e-9)
    assert sharded_factors == pytest.approx(factors(), rel=1e-9)


class Factors(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = torch.nn.ParameterList(tensors)

    def forward(self):
        return sum((param * torch.randn(param.shape).to(param)).sum().square() for param in self.tensors)


def factors(mesh=None):
    """One rank's shard of the first is empty, and the others' shards are unequal."""
    torch.manual_seed(0)
    shapes = {"a.lora_A": (1, 6), "b.lora_A": (3, 6), "c.lora_A": (3, 6), "b.lora_B": (7, 3)}
    net = Factors(torch.randn(shape, dtype=torch.float64) for shape in shapes.values())
    if mesh:
        fully_shard(net, mesh=mesh)
    optimizer = EmoNavi(zip(shapes, net.parameters(), strict=True), lr=0.05, direction="matrix")
    for _ in range(4):
        optimizer.zero_grad()
        (loss := net()).backward()
        optimizer.step(lambda loss=loss: loss)
    with optimizer.averaged(net):
        return torch.cat([whole(param.detach()).flatten() for param in net.parameters()]).tolist()
