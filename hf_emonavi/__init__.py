"""EmoNAVI for Hugging Face Transformers. Importing the package makes `optim="emonavi"` available."""

import importlib
from typing import TYPE_CHECKING, Any

from hf_emonavi import registration

if TYPE_CHECKING:
    from hf_emonavi.errors import UserError
    from hf_emonavi.optim import EmoAiry, EmoCats, EmoClan, EmoFact, EmoLynx, EmoNavi, EmoNeco, EmoSens, EmoZeal
    from hf_emonavi.recipes.finetune import Run, finetune
    from hf_emonavi.trainer import EmoNaviTrainer

__all__ = [
    "EmoAiry",
    "EmoCats",
    "EmoClan",
    "EmoFact",
    "EmoLynx",
    "EmoNavi",
    "EmoNaviTrainer",
    "EmoNeco",
    "EmoSens",
    "EmoZeal",
    "Run",
    "UserError",
    "finetune",
]
_HOMES = {"EmoNaviTrainer": "trainer", "Run": "recipes.finetune", "finetune": "recipes.finetune", "UserError": "errors"}


def __getattr__(name: str) -> Any:
    """Imports on first use: the command's help needs no torch, and a plain loop no Transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'optim')}", __name__), name)


registration.register()
