"""Turn Ctrl-C and SIGTERM on any process into a request to stop that all processes see at the same step."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from hf_emonavi.engines.ranks import in_group

# Set by `accelerate launch` and by torchrun.
_LAUNCHER_VARIABLES = ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID")


class StopRequest:
    """While entered, the two signals are noted instead of ending the process."""

    def __init__(self) -> None:
        self.began = time.monotonic()  # From which a time limit counts.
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

    def agreed(self, device: torch.device) -> int:
        """The number of a signal that any process has received, or 0. It costs one all-reduce of one number."""
        if self._launcher is not None and os.getppid() != self._launcher:
            # With one process, `accelerate launch` dies of SIGTERM without passing it on.
            self._received = self._received or int(signal.SIGTERM)
        if not in_group():
            return self._received
        number = torch.tensor(self._received, device=device)
        dist.all_reduce(number, op=dist.ReduceOp.MAX)
        return int(number)
