"""FSDP2."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import is_torch_version
from torch import Tensor

from hf_emonavi.control.options import Options
from hf_emonavi.engines import resharding
from hf_emonavi.engines.engine import Engine
from hf_emonavi.errors import UserError
from hf_emonavi.optim import EmoNavi, stored
from hf_emonavi.substitution import substituted

_DECISIVE = ("betas", "automatic")  # the entries of a group that its buffers depend on


class Fsdp(Engine):
    sharded = True

    @property
    def name(self) -> str:
        return "FSDP"

    def check_optimizer(self, trainer: Any, options: Options) -> None:
        if trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("EmoNAVI does not support FSDP1. Set fsdp_version to 2.")
        super().check_optimizer(trainer, options)

    @contextlib.contextmanager
    def training(self, trainer: Any, emonavi: bool) -> Iterator[None]:
        """Accelerate makes one unit of the input and output embeddings, which fails where more modules share their
        weight, as in T5, or a unit holds them already, as in BERT. If it finds none, the other units take them."""
        stock = trainer.accelerator.prepare

        def prepare(*args: Any, **kwargs: Any) -> Any:
            hidden = () if _embeddings_stand_alone(trainer.model) else ("get_input_embeddings", "get_output_embeddings")
            with substituted(vars(trainer.model), dict.fromkeys(hidden, lambda: None)):
                return stock(*args, **kwargs)

        with substituted(vars(trainer.accelerator), {"prepare": prepare}):
            yield

    def before_loading(self, optimizer: EmoNavi, checkpoint: Path) -> None:
        """The loader fills only the buffers that the optimizer has, so it first gets the settings that decide those."""
        if groups := _saved_groups(checkpoint, len(optimizer.param_groups)):
            optimizer.adopt(stored.load(groups))
            optimizer.state.clear()
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: saved[key] for key in _DECISIVE if key in saved})

    def check_lora(self, four_bits: bool, all_blocks: bool) -> None:
        if is_torch_version("<", "2.8"):
            raise UserError(
                "LoRA under FSDP2 needs torch 2.8 or newer, which can shard a base and an adapter of two types."
            )

    def leave_casting_to_autocast(self, accelerator: Any) -> None:
        accelerator.state.fsdp_plugin.mixed_precision_policy = None

    def recomputes(self, accelerator: Any) -> bool:
        return bool(accelerator.state.fsdp_plugin.activation_checkpointing)

    @contextlib.contextmanager
    def saving_whole(self, accelerator: Any) -> Iterator[None]:
        plugin = accelerator.state.fsdp_plugin
        settings = {
            name: getattr(plugin, name) for name in ("state_dict_type", "state_dict_config", "optim_state_dict_config")
        }
        with substituted(vars(plugin), settings):
            plugin.state_dict_config = plugin.optim_state_dict_config = None
            plugin.set_state_dict_type("FULL_STATE_DICT")
            yield

    def own_share(self, shares: resharding.Shares, trainer: Any, checkpoint: Path) -> list[Tensor]:
        made = []
        for shards in zip(*shares, strict=True):  # The first axis is cut as `torch.chunk` does.
            rows = math.ceil(sum(map(len, shards)) / dist.get_world_size())
            made.append(resharding.window(shards, dist.get_rank() * rows, rows))
        return made


def _embeddings_stand_alone(model: Any) -> bool:
    names = collections.Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    kinds = getattr(model, "_no_split_modules", None) or ()
    within = (part for unit in model.modules() if type(unit).__name__ in kinds for part in unit.modules())
    return max(names.values()) <= 2 and not any(isinstance(part, torch.nn.Embedding) for part in within)


def _saved_groups(checkpoint: Path, count: int) -> list[dict[str, Any]]:
    if (checkpoint / "optimizer.bin").is_file():
        return torch.load(checkpoint / "optimizer.bin", "cpu", weights_only=True, mmap=True)["param_groups"]
    if not (checkpoint / "optimizer_0").is_dir():
        return []
    reader = dcp.FileSystemReader(checkpoint / "optimizer_0")
    held = reader.read_metadata().state_dict_metadata
    names = {(n, key): f"optimizer.param_groups.{n}.{key}" for n in range(count) for key in (stored.KEY, *_DECISIVE)}
    values = {name: "" for name in names.values() if name in held}
    dcp.load(values, storage_reader=reader, no_dist=True)
    return [
        {key: values[name] for (at, key), name in names.items() if at == n and name in values} for n in range(count)
    ]
