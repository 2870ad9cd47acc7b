"""DeepSpeed ZeRO 1, 2 and 3."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_emonavi.control.options import Options
from hf_emonavi.engines import resharding
from hf_emonavi.engines.engine import Engine
from hf_emonavi.engines.zero_slices import ZeroSlices
from hf_emonavi.errors import UserError
from hf_emonavi.optim import EmoNavi
from hf_emonavi.substitution import substituted

_ZERO = "zero_optimization."
# Setting, the test for a value that is refused, and what to do about it.
_REFUSED: tuple[tuple[str, Callable[[Any], Any], str], ...] = (
    ("optimizer", bool, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "stage", lambda stage: stage not in (1, 2, 3), "Use stage 1, 2 or 3, or DDP in place of stage 0."),
    (_ZERO + "offload_optimizer.device", lambda device: device == "nvme", "Offload to 'cpu'."),
    (_ZERO + "offload_param.device", lambda device: device == "nvme", "Offload to 'cpu'."),
    (_ZERO + "offload_optimizer.ratio", lambda ratio: ratio not in (None, 1), "Adam would train a part: remove it."),
    (_ZERO + "offload_optimizer.super_offload", bool, "It would replace EmoNAVI: remove it."),
    (_ZERO + "zenflow", lambda block: block is not None, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "reflow", lambda block: block is not None, "It would replace EmoNAVI: remove the block."),
    (_ZERO + "mics_shard_size", lambda size: (size or 0) > 0, "Remove it."),
    (_ZERO + "zero_hpz_partition_size", lambda size: (size or 1) > 1, "Remove it."),
    (_ZERO + "elastic_checkpoint", bool, "Such checkpoints lose EmoNAVI's state: remove it."),
    ("checkpoint.load_universal", bool, "Such checkpoints lose EmoNAVI's state: remove it."),
    ("tensor_parallel.autotp_size", lambda size: (size or 1) > 1, "Remove it."),
    ("torch_autocast.enabled", bool, "Use the bf16 or fp16 block."),
    ("bf16.bf16_master_weights_and_grads", bool, "Small updates would be lost: remove it."),
    ("fp16.fp16_master_weights_and_grads", bool, "Small updates would be lost: remove it."),
)


class Zero(Engine):
    sharded = True
    holds_optimizer = True

    @property
    def _stage(self) -> int:
        return int(self.args.deepspeed_plugin.zero_stage)

    @property
    def name(self) -> str:
        return f"ZeRO-{self._stage}"

    def check_optimizer(self, trainer: Any, options: Options) -> None:
        super().check_optimizer(trainer, options)
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        for name, is_refused, advice in _REFUSED:
            if is_refused(config.get_value(name)):
                raise ValueError(f"EmoNAVI does not support this value of the DeepSpeed setting {name!r}. {advice}")
        if "scheduler" in config.config and options.lr is None:
            raise ValueError(
                "The DeepSpeed setting 'scheduler' gives rates of its own. Remove the block, or set learning_rate."
            )
        if trainer.optimizer is not None:
            raise ValueError("Under DeepSpeed, EmoNAVI trains once per Trainer. Build a new Trainer to train again.")

    @contextlib.contextmanager
    def training(self, trainer: Any, emonavi: bool) -> Iterator[None]:
        # EmoNAVI clips, after it has measured the gradient; and with offloading, Accelerate would swap in its own Adam.
        corrected = {"gradient_clipping": 0.0, "zero_force_ds_cpu_optimizer": False} if emonavi else {}
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
        with substituted(config, corrected), resharding.zero_on_any_number():
            yield

    def connect(self, trainer: Any, optimizer: EmoNavi, take_loss: Callable[[], Tensor]) -> None:
        optimizer.engine = ZeroSlices(trainer.model_wrapped, optimizer, take_loss)

    def measure(self, trainer: Any, optimizer: EmoNavi, take_loss: Callable[[], Tensor]) -> float | Tensor:
        assert isinstance(optimizer.engine, ZeroSlices)
        return optimizer.engine.end_update()

    def check_lora(self, four_bits: bool, all_blocks: bool) -> None:
        if four_bits:
            raise UserError("--load_in_4bit does not work under DeepSpeed. To shard 4-bit weights, use --engine fsdp2.")
        if self._stage == 3 and not all_blocks:
            raise UserError("ZeRO-3 does not save an adapter's frozen layers, so LoRA there needs --blocks all.")

    def adjust_arguments(self) -> None:
        if self._stage == 3:  # Without this, it saves shards only, and no model that Transformers can load.
            settings = self.args.deepspeed_plugin.deepspeed_config["zero_optimization"]
            settings["stage3_gather_16bit_weights_on_model_save"] = True

    @contextlib.contextmanager
    def accumulating(self, accelerator: Any, model: Any) -> Iterator[None]:
        state = accelerator.gradient_state
        syncs = state.sync_gradients
        state._set_sync_gradients(False)  # Or else the backward pass would take the step.
        try:
            yield
        finally:
            state._set_sync_gradients(syncs)

    def backward(self, accelerator: Any, loss: Tensor) -> None:
        accelerator.backward(loss, scale_wrt_gas=False)

    def own_share(self, shares: resharding.Shares, trainer: Any, checkpoint: Path) -> list[Tensor]:
        return resharding.ZeroCheckpoint(checkpoint, trainer.model_wrapped).recut(shares)
