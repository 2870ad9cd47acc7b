"""The functions that the controller needs, for floats and for the 0-dimensional tensors that carry a tangent."""

from __future__ import annotations

import math
from typing import Any


def tanh(x: Any) -> Any:
    return x.tanh() if hasattr(x, "tanh") else math.tanh(x)


def exp(x: Any) -> Any:
    return x.exp() if hasattr(x, "exp") else math.exp(x)


def log(x: Any) -> Any:
    return x.log() if hasattr(x, "log") else math.log(x)


def sqrt(x: Any) -> Any:
    """With no tangent at 0, where it would be 0/0."""
    return (x.sqrt() if hasattr(x, "sqrt") else math.sqrt(x)) if x > 0 else 0.0
