"""The stored form of the optimizer.

What belongs to it as a whole is one JSON string, under KEY in every parameter group of the state dict. Groups are the
only place that survives the checkpoints of DDP, FSDP2 and ZeRO alike, and a sharded load insists on the same keys that
were saved, which a single string keeps true from one release to the next.
"""

from __future__ import annotations

import itertools
import json
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from hf_emonavi.control import migration
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import Options
from hf_emonavi.optim.groups import Group, split
from hf_emonavi.optim.state import State, prepare

KEY = "emonavi"
FORMAT = 6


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
    if saved["format"] < 6:
        saved["control"] = migration.from_format_5(saved["control"])
    options, control = migration.rebuild(Options(), saved["options"]), migration.read(saved["control"])
    return Stored(options, control, saved["rates"], saved["averaged"], tuple(saved["scales"]), tuple(saved["factors"]))


def states(state_dict: dict[str, Any], own: list[Group], saved: Stored) -> tuple[dict[Tensor, State], list[str]]:
    """The saved states, fitted to the parameters of the `own` groups, and the names of the buffers that they lacked."""
    groups = state_dict["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in own]:
        raise ValueError("This optimizer state is for another model: its groups have other numbers of parameters.")
    pairs = list(zip(own, groups, strict=True))
    keys = {param: key for new, old in pairs for param, key in zip(new["params"], old["params"], strict=True)}
    found, lacking = dict[Tensor, State](), set[str]()
    for part in split(
        [old | {"params": new["params"]} for new, old in pairs], saved.scales, saved.factors, saved.options
    ):
        for param, axis in itertools.zip_longest(part.params, part.rank_axes):
            if kept := state_dict["state"].get(keys[param]):
                found[param] = dict(kept)
                prepare(param, found[param], part.group, axis, saved.options)
                lacking |= found[param].keys() - kept.keys()
    return found, sorted(lacking)
