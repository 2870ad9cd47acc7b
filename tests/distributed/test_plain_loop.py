"""The optimizer under torch.distributed, with no Trainer."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_emonavi import EmoNavi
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
    return optimizer.control, results


def test_replicated_tensors_count_once_and_sharded_ones_are_summed():
    (control, results), *others = launch.launch("ddp", partly_sharded)
    _, expected = train(loop.network(), lambda step: range(launch.WORLD * step, launch.WORLD * (step + 1)))
    assert results == pytest.approx(expected, rel=1e-9)
    assert all(other == control for other, _ in others)
