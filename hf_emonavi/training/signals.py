"""Turn Ctrl-C, SIGTERM or the time limit on any process into a stop that all processes make at the same step."""

import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from hf_emonavi.engines.ranks import in_group

# Set by `accelerate launch` and by torchrun.
_LAUNCHER_VARIABLES = ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID")
OUT_OF_TIME = 1  # Lower than the numbers of the two signals.


class Interrupted(Exception):
    """A signal has stopped the run, and `checkpoint` holds all of it."""

    def __init__(self, signal: int, checkpoint: Path) -> None:
        super().__init__(signal, checkpoint)
        self.signal, self.checkpoint = signal, checkpoint


class StopRequest:
    """While entered, the two signals are noted instead of ending the process."""

    _now = staticmethod(time.monotonic)

    def __init__(self, again: str) -> None:
        self.again = again  # How to go on with the run, and lose nothing of it.
        self._began = self._now()
        self._received = 0
        self._previous: dict[int, Any] = {}
        self._launcher = os.getppid() if any(name in os.environ for name in _LAUNCHER_VARIABLES) else None

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._received = number

    def agreed(self, device: torch.device, time_limit: float | None) -> int:
        """A signal that any process has received, OUT_OF_TIME if any is past the limit, or 0: one all-reduce."""
        if self._launcher is not None and os.getppid() != self._launcher:
            # With one process, `accelerate launch` dies of SIGTERM without passing it on.
            self._received = self._received or int(signal.SIGTERM)
        late = time_limit is not None and self._now() - self._began >= time_limit
        own = self._received or (OUT_OF_TIME if late else 0)
        if not in_group():
            return own
        number = torch.tensor(own, device=device)
        dist.all_reduce(number, op=dist.ReduceOp.MAX)
        return int(number)
