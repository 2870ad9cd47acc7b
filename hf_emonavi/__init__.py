"""EmoNAVI for Hugging Face Transformers. Importing the package makes `optim="emonavi"` available."""

import importlib
from typing import TYPE_CHECKING, Any

from hf_emonavi import registration

if TYPE_CHECKING:
    from hf_emonavi.optim import EmoNavi
    from hf_emonavi.trainer import EmoNaviTrainer

__all__ = ["EmoNavi", "EmoNaviTrainer"]

# Imported on first use: the command's help needs neither, and a plain loop needs no Transformers.
_HOMES = {"EmoNavi": "hf_emonavi.optim", "EmoNaviTrainer": "hf_emonavi.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


registration.register()
