"""Resuming under FSDP2, whose loader fills only the buffers that the new optimizer would have by itself."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from hf_emonavi.optim import EmoNavi, stored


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


_DECISIVE = ("betas", "automatic")  # the entries of a group that its buffers depend on


def make_room(optimizer: EmoNavi, checkpoint: Path) -> None:
    """Give the optimizer those of the checkpoint's settings that decide which buffers it has."""
    if groups := _saved_groups(checkpoint, len(optimizer.param_groups)):
        optimizer.adopt(stored.load(groups))
        optimizer.state.clear()
        for group, saved in zip(optimizer.param_groups, groups, strict=False):
            group.update({key: saved[key] for key in _DECISIVE if key in saved})
