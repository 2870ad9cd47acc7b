"""What the tests of Trainer share with those that run it on several processes."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import tiny


class Mean(torch.nn.Module):
    """Learns the mean of its inputs, and then can do no better."""

    def __init__(self):
        super().__init__()
        self.guess = torch.nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return {"loss": (x - self.guess).square().mean()}


def plateau_rows():
    return [{"x": row} for row in 3 + torch.randn(8000, 64, generator=torch.Generator().manual_seed(0))]


def reloaded(folder, lora):
    return (
        PeftModel.from_pretrained(tiny.model(lora, adapter=False), folder)
        if lora
        else AutoModelForCausalLM.from_pretrained(folder)
    )


def interrupted(folder, **given):
    def interrupt(state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt

    made = tiny.trainer(folder, callbacks=[tiny.at("on_step_end", interrupt)], **given)
    with pytest.raises(KeyboardInterrupt):
        made.train()
    return made
