"""All that differs between engines, as one interface. This class is one process or DDP, and the others extend it."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from hf_emonavi.control.members import MEMBERS, refusal_of_shards
from hf_emonavi.control.options import Options
from hf_emonavi.optim import EmoNavi
from hf_emonavi.optim.sharding import engine as placement


class Engine:
    sharded = False  # No process has a whole model that it can use alone.
    holds_optimizer = False  # It allocates the optimizer's state, as flat slices, and takes the step itself.

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args

    @property
    def name(self) -> str:
        """That of its checkpoints' layout, which suits any number of processes."""
        return "one process or DDP"

    @property
    def title(self) -> str:
        if self.args.world_size == 1:
            return "one process"
        return f"{self.name if self.sharded else 'DDP'} on {self.args.world_size} processes"

    @property
    def shards(self) -> int:
        return self.args.world_size if self.sharded else 1

    @property
    def lockstep(self) -> bool:
        """Whether it communicates in every micro-batch."""
        return self.sharded or bool(getattr(self.args, "ddp_static_graph", None) and self.args.world_size > 1)

    # For any Trainer that has EmoNAVI.

    def check_optimizer(self, trainer: Any, options: Options) -> None:
        """Raise a ValueError that names any setting which would replace EmoNAVI or mislead it."""
        state = trainer.accelerator.state
        if state.distributed_type in ("XLA", "MEGATRON_LM"):
            raise ValueError(f"EmoNAVI does not support distributed_type {state.distributed_type.value}.")
        for name in ("tp_size", "cp_size", "sp_size"):
            if (getattr(getattr(state, "parallelism_config", None), name, None) or 1) > 1:
                raise ValueError(f"EmoNAVI does not support parallelism_config.{name} above 1. Use DDP, FSDP2 or ZeRO.")
        if getattr(trainer, "is_distributed_loading_by_transformers", False):
            raise ValueError("EmoNAVI does not support a model loaded with distributed_config. Use DDP, FSDP2 or ZeRO.")
        if self.sharded and not MEMBERS[options.member].elementwise:
            raise ValueError(refusal_of_shards(options.member))

    def training(self, trainer: Any, emonavi: bool) -> contextlib.AbstractContextManager[None]:
        """The corrections that hold while `train()` runs."""
        return contextlib.nullcontext()

    def before_loading(self, optimizer: EmoNavi, checkpoint: Path) -> None:
        """Prepare the optimizer for this checkpoint's state."""

    def connect(self, trainer: Any, optimizer: EmoNavi, take_loss: Callable[[], Tensor]) -> None:
        """Tell the optimizer where its weights are."""
        optimizer.engine = placement.Engine(trainer.model)

    def measure(self, trainer: Any, optimizer: EmoNavi, take_loss: Callable[[], Tensor]) -> float | Tensor:
        """Give the optimizer the step's loss, and return the norm of its gradient."""
        trainer.accelerator.unscale_gradients()
        optimizer.observe(take_loss())
        return optimizer.observed.norm if optimizer.observed else 0.0

    # For the recipes.

    def check_lora(self, four_bits: bool, all_blocks: bool) -> None:
        """Refuse an adapter that it cannot train."""

    def adjust_arguments(self) -> None:
        """Change what the recipes need changed in the engine's own settings."""

    def leave_casting_to_autocast(self, accelerator: Any) -> None:
        """Keep it from casting the weights, some of which hold 4-bit codes."""

    def recomputes(self, accelerator: Any) -> bool:
        """Whether its own settings ask for gradient checkpointing."""
        return False

    def accumulating(self, accelerator: Any, model: Any) -> contextlib.AbstractContextManager[None]:
        """For each micro-batch but a batch's last, which alone may exchange gradients."""
        return contextlib.nullcontext() if self.lockstep else accelerator.no_sync(model)

    def backward(self, accelerator: Any, loss: Tensor) -> None:
        accelerator.backward(loss)

    def saving_whole(self, accelerator: Any) -> contextlib.AbstractContextManager[None]:
        """Within this, `save_model` writes weights that load in one process."""
        return contextlib.nullcontext()

    def own_share(self, shares: Sequence[Sequence[Tensor]], trainer: Any, checkpoint: Path) -> list[Tensor]:
        """This process's share of a snapshot that any number of processes saved with the checkpoint."""
        return list(shares[0])
