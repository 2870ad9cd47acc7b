"""Makes `optim="emonavi"` valid without importing Transformers, which takes seconds, before the program does."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hf_emonavi.control.members import NAMES
from hf_emonavi.control.options import TYPED


def _add_names(training_args: Any) -> None:
    """Transformers has no registry of optimizers, and its parser lists the members of this enum as the choices."""
    enum = training_args.OptimizerNames
    for name in NAMES:
        if name in enum._value2member_map_:
            continue
        entry: Any = str.__new__(enum, name)
        entry._name_, entry._value_ = name.upper(), name
        entry.__reduce_ex__ = lambda _, name=name: (str, (name,))  # so training_args.bin loads without this package
        type.__setattr__(enum, name.upper(), entry)
        enum._member_map_[name.upper()] = enum._value2member_map_[name] = entry
        enum._member_names_.append(name.upper())
        if enum(name) is not entry or entry not in list(enum):
            raise ImportError(f"hf-emonavi could not add optim={name!r} to this release of Transformers or Python.")


def _note_typed_floats(training_args: Any) -> None:
    """A float that the user typed is another object than its field's default, even if equal, until it is pickled."""
    cls = training_args.TrainingArguments
    stock = cls.__post_init__

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        floats = (field for field in dataclasses.fields(self) if isinstance(field.default, float))
        typed = [field.name for field in floats if getattr(self, field.name, field.default) is not field.default]
        vars(self).setdefault(TYPED, typed)
        stock(self)

    cls.__post_init__ = post_init


def _extend_arguments(training_args: ModuleType) -> None:
    _add_names(training_args)
    _note_typed_floats(training_args)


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
    for name, action in (("transformers.training_args", _extend_arguments), ("transformers.trainer", _wrap_trainer)):
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, action))
