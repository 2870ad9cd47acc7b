"""The Trainer subclass."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from typing import Any

from transformers import Trainer
from transformers.training_args import OptimizerNames

from hf_emonavi.trainer.bridge import is_emonavi


class EmoNaviTrainer(Trainer):
    """A `Trainer` whose optimizer is EmoNAVI. It takes Trainer's arguments, and trains as `optim="emonavi"` does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given: Any = vars(self)["args"]
        if is_emonavi(given.optim):
            return
        if given.optim != next(field.default for field in dataclasses.fields(given) if field.name == "optim"):
            warnings.warn(
                f"EmoNaviTrainer uses EmoNAVI, not optim={OptimizerNames(given.optim).value!r}.", stacklevel=2
            )
        self.args = copy.copy(given)  # the caller may use theirs again, with another trainer
        self.args.optim = OptimizerNames("emonavi")
