"""The stored form of everything that belongs to the optimizer as a whole.

It is one JSON string, under KEY in every parameter group of the state dict. Groups are the only place that survives
the checkpoints of DDP, FSDP2 and ZeRO alike, and a sharded load insists on the same keys that were saved, which a
single string keeps true from one release to the next.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from hf_emonavi.control import migration
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options

KEY = "emonavi"
FORMAT = 3


@dataclass(frozen=True)
class Stored:
    options: Options
    control: Control
    rates: dict[str, float]  # those that the last step used
    averaged: bool  # the parameters held the averaged weights, and the state the live ones
    scales: tuple[float, ...] = ()  # of the rate, in the order of the parameters
    factors: tuple[str, ...] = ()  # likewise: which factor of LoRA each is, if any


def dump(stored: Stored) -> str:
    return json.dumps({"format": FORMAT, **asdict(stored)})


def load(groups: list[dict[str, Any]]) -> Stored:
    if not groups or KEY not in groups[0]:
        raise ValueError(
            "This optimizer state was not saved by EmoNAVI. Resume with the optimizer that saved it, "
            "or start a new run from the checkpoint's weights."
        )
    saved = json.loads(groups[0][KEY])
    if saved["format"] > FORMAT:
        raise ValueError(
            f"This EmoNAVI state has format {saved['format']}, and this release of hf-emonavi reads up to "
            f"format {FORMAT}. Upgrade hf-emonavi."
        )
    if saved["format"] < 2:  # such a run keeps the rates that it had
        saved["paces"], saved["options"]["paced"] = [], True
    if saved["format"] < 3:  # and its direction
        saved["scales"], saved["factors"], saved["options"]["direction"] = saved["paces"], [], "adam"
        saved["control"] = migration.from_format_2(saved["control"])
    options, control = migration.rebuild(Options(), saved["options"]), migration.read(saved["control"])
    return Stored(options, control, saved["rates"], saved["averaged"], tuple(saved["scales"]), tuple(saved["factors"]))
