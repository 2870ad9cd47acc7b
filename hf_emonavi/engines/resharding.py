"""Read shards that another number of processes has saved: ZeRO's checkpoints, and snapshots of the weights.

DeepSpeed's universal checkpoints cannot do this. Their converter requires Adam's two moments, and drops any other
buffer, such as EmoNAVI's average.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hf_emonavi.substitution import substituted

Shares = Sequence[Sequence[Tensor]]  # Each process's flat pieces under ZeRO, or its shard of each tensor under FSDP2.


class _Slot(NamedTuple):
    """Stage 3 gives each process an equal part of a tensor, at `start` in its piece. Stages 1 and 2 lay a group's
    tensors end to end, this one at `start`, and cut that into a piece for each process."""

    piece: int
    start: int
    size: int


def _slots(shapes: list[dict[str, Any]], state: dict[str, Any], processes: int) -> dict[str, _Slot]:
    slots, paddings = {}, state.get("param_alignment_paddings")
    for piece, group in enumerate(shapes):
        start = 0
        for at, (name, shape) in enumerate(group.items()):
            slots[name] = _Slot(piece, start, size := math.prod(shape))
            start += math.ceil(size / processes) if state["zero_stage"] == 3 else size
            start += paddings[piece][at] if paddings else 0
    return slots


def window(parts: Sequence[Tensor], start: int, length: int) -> Tensor:
    """Of the parts' concatenation, which is not made."""
    found = []
    for part in parts:
        found.append(part[max(0, start) : max(0, start + length)])
        start -= len(part)
    return torch.cat(found)


class ZeroCheckpoint:
    """Its files are mapped into memory, so that this process reads only what falls to it."""

    def __init__(self, folder: Path, engine: Any) -> None:
        def read(path: Path) -> Any:  # Pickles, as DeepSpeed itself reads them.
            return torch.load(path, "cpu", mmap=True, weights_only=False)

        files = _optimizer_files(folder)
        self._saved = [read(path)["optimizer_state_dict"] for path in files]
        self._general = read(min(files[0].parent.glob("*_model_states.pt")))
        self._engine, self._own = engine, engine.optimizer.state_dict()
        self._stage3 = self._own["zero_stage"] == 3
        self._pieces = getattr(
            engine.optimizer, "fp32_partitioned_groups_flat" if self._stage3 else "single_partition_of_fp32_groups"
        )
        self._old = _slots(self._general["param_shapes"], self._saved[0], len(files))
        self._new = _slots(engine._get_zero_param_shapes(), self._own, dist.get_world_size())

    def recut(self, shares: Shares) -> list[Tensor]:
        """This process's pieces of numbers that are laid out as the saved weights are."""
        return [self._piece(at, lambda piece: [own[piece] for own in shares]) for at in range(len(self._pieces))]

    def _piece(self, at: int, saved: Callable[[int], list[Tensor]]) -> Tensor:
        made, rank = torch.zeros(len(self._pieces[at]), dtype=self._pieces[at].dtype), dist.get_rank()
        for name, (_, start, size) in self._members(at).items():
            old = self._old[name]
            parts, origin = saved(old.piece), old.start
            if self._stage3:
                parts, origin = [part[origin : origin + math.ceil(size / len(parts))] for part in parts], 0
                room = math.ceil(size / dist.get_world_size())
                first = rank * room
            else:
                first, start = max(0, rank * len(made) - start), max(0, start - rank * len(made))
                room = len(made) - start
            if (length := min(room, size - first)) > 0:
                made[start : start + length] = window(parts, origin + first, length)
        return made

    def _members(self, at: int) -> dict[str, _Slot]:
        return {name: slot for name, slot in self._new.items() if slot.piece == at}

    def _buffers(self, at: int, saved: list[dict[int, dict[str, Any]]]) -> dict[str, Any]:
        """The optimizer's state for a piece. Single numbers, such as the step, are alike throughout a group."""

        def recut(key: str) -> Tensor:
            return self._piece(at, lambda piece: [own[piece][key] for own in saved])

        kept = saved[0].get(self._old[next(iter(self._members(at)))].piece, {})
        return {key: recut(key) if getattr(value, "ndim", 0) else copy.deepcopy(value) for key, value in kept.items()}

    @torch.no_grad()
    def load(self) -> None:
        """Give DeepSpeed the state that this process would have saved. Frozen weights stay as they were loaded."""
        engine, zero, first = self._engine, self._engine.optimizer, self._saved[0]
        weights = "fp32_flat_groups" if self._stage3 else "single_partition_of_fp32_groups"
        inner = "optimizer_state_dict" if self._stage3 else "base_optimizer_state"
        groups = zip(first[inner]["param_groups"], self._own[inner]["param_groups"], strict=True)
        buffers = [own[inner]["state"] for own in self._saved]
        state = self._own | {key: first[key] for key in ("loss_scaler", "dynamic_loss_scale")}
        state[weights] = self.recut([own[weights] for own in self._saved])
        state[inner] = {
            "state": {at: self._buffers(at, buffers) for at in range(len(self._pieces))},
            "param_groups": [group | {"params": own["params"]} for group, own in groups],
        }
        if self._stage3:
            zero.checkpoint_event_prologue()  # drops every gathered parameter
        zero.load_state_dict([state] * dist.get_world_size(), load_optimizer_states=True, load_from_fp32_weights=True)
        (zero.checkpoint_event_epilogue if self._stage3 else zero.update_lp_params)()
        for name, buffer in engine.module.named_buffers():
            buffer.copy_(self._general["module"].get(name, buffer))
        if engine.lr_scheduler is not None:
            engine.lr_scheduler.load_state_dict(self._general["lr_scheduler"])
        for counter in ("global_steps", "global_samples", "skipped_steps"):
            setattr(engine, counter, self._general[counter])


def _optimizer_files(checkpoint: Path) -> list[Path]:
    """In the order of their ranks, which is all that their names differ in."""
    return sorted(checkpoint.glob("global_step*/*_optim_states.pt"), key=lambda path: (len(path.name), path.name))


@contextlib.contextmanager
def zero_on_any_number() -> Iterator[None]:
    """Within this, Trainer also resumes from such a checkpoint."""
    import transformers.trainer  # Not at the top: importing it applies our patches, which import the engines.

    def load(stock: Callable[..., None], engine: Any, checkpoint: str, **settings: Any) -> None:
        if len(_optimizer_files(Path(checkpoint))) in (0, dist.get_world_size()):
            stock(engine, checkpoint, **settings)
        else:
            ZeroCheckpoint(Path(checkpoint), engine).load()

    names = vars(transformers.trainer)
    with substituted(names, {"deepspeed_load_checkpoint": functools.partial(load, names["deepspeed_load_checkpoint"])}):
        yield
