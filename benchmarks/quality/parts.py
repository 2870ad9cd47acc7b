"""The rule with one of its parts taken out, and the development cases on which that part acts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

from benchmarks.quality.results import Job
from hf_emonavi.control import rate

RATE = rate.__name__
_LEARN = rate.learn


@dataclass(frozen=True)
class Part:
    cases: tuple[str, ...] = ()
    optim_args: str = ""
    patches: Mapping[str, object] = field(default_factory=dict)

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for target, value in self.patches.items():
                stack.enter_context(mock.patch(target, value))
            yield


def _forgetting_the_first_epoch(known: rate.Rate, *step: Any) -> rate.Rate:
    return _LEARN(replace(known, unseen=0.0), *step)


WITHOUT = {
    "The loss on unseen rows": Part(("labels", "labels-full"), patches={f"{RATE}.learn": _forgetting_the_first_epoch}),
    "Progress": Part(("labels", "chat"), patches={f"{RATE}.PROGRESS": 0.0}),
    "Steering": Part(("labels-full",), "steer=False"),
    "The brake": Part(("eight-epochs",), "brake=False"),
    "The matrix direction": Part(("labels", "chat", "many-classes"), "direction=adam"),
    "Momentum from the average": Part(("labels-full", "bursts"), patches={f"{RATE}.MOST_MOMENTUM": 0.0}),
    "The average": Part(("labels", "chat", "few-classes"), patches={f"{RATE}.average_weight": lambda step: 1.0}),
    "The gain": Part(("bursts",), "alpha=0"),
    "Waiting out a burst": Part(("bursts",), patches={"hf_emonavi.control.signal.RAISED": math.inf}),
    "A classifier's two policies": Part(("many-classes", "few-classes"), "head_rate=False"),
    "The head's share by classes": Part(("few-classes", "rare-class"), patches={f"{RATE}.MANY_CLASSES": 1}),
    "Rates that never rise": Part(
        ("rare-class",), patches={f"{RATE}._never_rising": lambda rate, group, wanted: wanted}
    ),
    "Clipping only outliers": Part(("rare-class",), "max_grad_norm=1"),
}
PLOTTED = {
    "The rule": Job("labels", "flag"),
    "If it went by the training loss": Job("labels", "The loss on unseen rows"),
}
