"""Let the first process act for all, or all share a piece of work."""

import atexit
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from hf_emonavi.errors import UserError

T = TypeVar("T")


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def leave_group_at_exit() -> None:
    """Only for a run that ended in order: after an error, leaving could wait for the others for ever."""
    if in_group():
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def on_first(action: Callable[[], T]) -> T:
    """Once all processes are here, run `action` on the first, and give its result or its error to each."""
    if not in_group():
        return action()
    dist.barrier()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def shared(items: Sequence[Any], work: Callable[[Sequence[Any]], list[T]]) -> list[T]:
    """The result for each item, on every process. Each works on as many, so that a sharded model can be asked."""
    if not in_group():
        return work(items)
    count = dist.get_world_size()
    own = [items[at % len(items)] for at in range(dist.get_rank(), math.ceil(len(items) / count) * count, count)]
    parts: list[Any] = [None] * count
    dist.all_gather_object(parts, work(own))
    return [parts[at % count][at // count] for at in range(len(items))]
