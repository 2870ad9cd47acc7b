"""The default rule's steps, as they were stored. `python -m tests.optim.test_trajectory` stores them anew."""

import json
from pathlib import Path

import pytest
import torch

from hf_emonavi import EmoNavi
from tests.devices import each_path

STORED = Path(__file__).parents[1] / "fixtures" / "default-trajectory.json"
CASES = ("full", "lora", "classifier")


def wave(*shape, phase):
    """Numbers that no change to torch's generator can alter."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() * 0.37 + phase).sin().view(shape)


def trajectory(case, path="auto"):
    """Five epochs of twelve batches, with a burst of wrong targets in the third."""
    inputs, frozen = wave(12, 8, 6, phase=1), wave(5, 6, phase=2)
    targets = (inputs @ wave(6, 3, phase=3)).tanh() + 0.2 * wave(12, 8, 3, phase=4)
    first, second, head = (0.3 * wave(*shape, phase=5) for shape in ((2, 6), (5, 2), (3, 5)))
    names = ("lora_A", "lora_B") if case == "lora" else ("first", "second")
    body = list(zip(names, (first.requires_grad_(), second.zero_().requires_grad_()), strict=True))
    groups = [{"params": body}, {"params": [("head", head.requires_grad_())], "head": case == "classifier"}]
    optimizer, found = EmoNavi(groups, path=path), {"step_size": []}
    for step in range(60):
        optimizer.set_epoch(step // 12)
        optimizer.zero_grad()
        outputs = (inputs[step % 12] @ (frozen + second @ first).T).tanh() @ head.T
        wanted = targets[step % 12] * (-1 if step in (30, 31) else 1)
        mistakes = torch.nn.functional.cross_entropy(outputs, wanted.argmax(1))
        loss = mistakes if case == "classifier" else (outputs - wanted).square().mean()
        loss.backward()
        optimizer.observe(loss)
        optimizer.step()
        found["step_size"].append(optimizer.telemetry()["step_size"])
    return found | {"result": torch.cat([mean.flatten() for mean in optimizer.snapshot()]).tolist()}


@each_path
@pytest.mark.parametrize("case", CASES)
def test_the_default_takes_the_stored_steps(case, path):
    expected = json.loads(STORED.read_bytes())[case]
    assert trajectory(case, path) == {key: pytest.approx(values, rel=1e-7) for key, values in expected.items()}


if __name__ == "__main__":
    STORED.write_text(json.dumps({case: trajectory(case) for case in CASES}) + "\n", encoding="utf-8")
