"""`emonavi run` puts this folder on PYTHONPATH, so that each Python process under it registers the names."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
_shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _here])
if _shadowed and _shadowed.loader:
    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))
if importlib.util.find_spec("hf_emonavi"):  # A child may run in another environment.
    importlib.import_module("hf_emonavi")
