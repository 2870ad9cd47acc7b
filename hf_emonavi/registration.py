"""Makes `optim="emonavi"` valid without importing Transformers, which takes seconds, before the program does."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "emonavi"


def _add_name(training_args: Any) -> None:
    """Transformers has no registry of optimizers, and its parser lists the members of this enum as the choices."""
    names = training_args.OptimizerNames
    if NAME in names._value2member_map_:
        return
    member: Any = str.__new__(names, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    member.__reduce_ex__ = lambda protocol: (str, (NAME,))  # so that training_args.bin loads without this package
    type.__setattr__(names, NAME.upper(), member)
    names._member_map_[NAME.upper()] = names._value2member_map_[NAME] = member
    names._member_names_.append(NAME.upper())
    if names(NAME) is not member or member not in list(names):
        raise ImportError(f"hf-emonavi could not add optim={NAME!r} to this release of Transformers or Python.")


def _wrap_trainer(_: ModuleType) -> None:
    importlib.import_module("hf_emonavi.trainer")  # does so as its last act, also if it is what imported Trainer


class _AfterImport:
    """An import finder that finds nothing itself, and calls `action` when the module `name` has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = exec_module
        return spec


def register() -> None:
    for name, action in (("transformers.training_args", _add_name), ("transformers.trainer", _wrap_trainer)):
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, action))
