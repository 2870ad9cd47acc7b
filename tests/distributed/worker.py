"""What each rank runs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import Trainer

from hf_emonavi import EmoNaviTrainer
from hf_emonavi.optim.sharding import engine as ours
from hf_emonavi.trainer import find_optimizer
from tests import launch, tiny

GLOBAL_BATCH = 8


@dataclass
class Outcome:
    engine: tuple[str, int]
    history: list[dict]
    control: Any
    eval_loss: float
    collectives: int
    replica: list[float]

    def logged(self, key):
        return [entry[key] for entry in self.history if "loss" in entry]


def spoiling(cls, faults):
    """A trainer that, on the last rank only, spoils the loss or the gradient of the steps in `faults`."""

    class Spoiling(cls):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            last = self.args.process_index == self.args.world_size - 1
            fault = faults.get(self.state.global_step + 1) if model.training else None
            if fault == "gradient" and last:
                loss.register_hook(lambda grad: grad * math.inf)
            if fault == "empty":
                return loss * 0
            return loss + math.nan if fault == "loss" and last else loss

    return Spoiling


def train(folder, lora=False, dtype=torch.float32, dropout=0.0, subclass=False, faults=None, resume=None, **given):
    world = launch.world_size()
    accumulation = given.setdefault("gradient_accumulation_steps", 2)
    given = {
        "use_cpu": False,
        "per_device_train_batch_size": GLOBAL_BATCH // world // accumulation,
        "per_device_eval_batch_size": GLOBAL_BATCH // world,
        "optim": "adamw_torch_fused" if subclass else "emonavi",
        **given,
    }
    if given.get("bf16") or given.get("fp16"):  # Transformers allows these on a CPU only with use_cpu
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True).start()
    cls = EmoNaviTrainer if subclass else Trainer
    net = tiny.model(lora, dtype, dropout)
    trainer = tiny.trainer(folder, net, cls=spoiling(cls, faults) if faults else cls, **given)
    with mock.patch.object(ours, "dist", wraps=dist) as watched:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    control = find_optimizer(trainer).control
    eval_loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    engine = launch.engine_of(trainer)
    replica = launch.whole_weights(trainer)
    return Outcome(engine, trainer.state.log_history, control, eval_loss, watched.all_reduce.call_count, replica)


def run(engine, folder, world=None, **given):
    """The outcome, once it is known that the engine ran and that all ranks agree."""
    first, *others = launch.launch(engine, train, folder, world=world, **given)
    assert first.engine == (engine, 1 if engine == "single" else world or launch.WORLD)
    assert all((other.control, other.replica) == (first.control, first.replica) for other in others)
    return first


def saved_weights(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return load_file(path)
