"""`--blocks`: train only some of a model's blocks."""

import re
from typing import Any

from torch import nn

from hf_emonavi.errors import UserError
from hf_emonavi.models import vision


def choose(spec: str, count: int) -> range:
    """The blocks, of `count` numbered from 0, that "all", "top N", "A-B" or "A" names."""
    if spec == "all":
        return range(count)
    if top := re.fullmatch(r"top[ :]?(\d+)", spec):
        chosen = range(count - int(top[1]), count)
    elif ends := re.fullmatch(r"(\d+)(?:-(\d+))?", spec):
        chosen = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    else:
        raise UserError(f"--blocks must be 'all', 'top N' or a range such as '2-5'; got {spec!r}.")
    if not chosen or chosen[0] < 0 or chosen[-1] >= count:
        raise UserError(f"--blocks {spec} does not fit this model, whose blocks are 0-{count - 1}.")
    return chosen


def freeze_others(model: Any, spec: str, count: int, heads: list[str]) -> None:
    """Freeze all that lies outside the chosen blocks, the modules named in `heads`, and an adapter's new tokens."""
    if spec == "all":
        return
    stack = next(
        (m for m in vision.language_model(model).modules() if isinstance(m, nn.ModuleList) and len(m) == count), None
    )
    if stack is None:
        raise UserError(f"--blocks {spec}: this model keeps its {count} blocks in no list.")
    trained = {param for number in choose(spec, count) for param in stack[number].parameters()}
    for name, param in model.named_parameters():
        if param not in trained and not any(f".{part}." in f".{name}" for part in (*heads, "token_adapter")):
            param.requires_grad_(False)
