"""The code that sweeps over the weights, and the choice among it."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from hf_emonavi.control.options import Options
from hf_emonavi.optim.backends import batched, gpu, native, reference
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.directions import Direction
from hf_emonavi.optim.move import Move


class Backend(Protocol):
    PATH: str  # its name in the `path` option and in the log

    def accepts(self, block: Block) -> bool: ...

    def measure(self, block: Block) -> Tensor:
        """‖g‖₁ and ‖g‖₂²."""

    def update(self, block: Block, move: Move) -> Tensor:
        """Advance the weights, their buffers and their average. Returns ⟨g, w − w̄⟩ as it was before."""


# The fastest first. A backend hands the blocks that it cannot take on to those after it.
_ALL: tuple[Backend, ...] = (gpu, native, batched, reference)
_FROM = {"auto": _ALL} | {backend.PATH: _ALL[index:] for index, backend in enumerate(_ALL)}


def choose(block: Block, options: Options, direction: Direction | None = None) -> Backend:
    """To update the block in this direction, or with none to measure it."""
    plain = direction is None or direction.in_kernels
    return next(
        found for found in _FROM[options.path] if (plain or found not in (gpu, native)) and found.accepts(block)
    )
