"""The averaged weights: showing them in the parameters, copying them, and going back to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hf_emonavi.control.options import Options
from hf_emonavi.optim import state
from hf_emonavi.optim.sharding.dtensor import local, shard_count
from hf_emonavi.optim.sharding.engine import Engine


class Averaging(torch.optim.Optimizer):
    """An optimizer whose steps keep each parameter's running average in its state."""

    options: Options
    engine: Engine
    holds_average: bool  # the parameters do, and the state holds the live weights

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @contextlib.contextmanager
    def averaged(self, model: nn.Module | None = None) -> Iterator[None]:
        """Within this block the parameters hold the averaged weights: evaluate and save here.

        Args:
            model: Needed under FSDP2 only, whose gathered copies of the weights must be dropped.
        """
        if model is not None:
            self.engine = Engine(model)
        if self.engine.model is None and any(shard_count(param) > 1 for param in self._params()):
            raise ValueError("The parameters are sharded, so pass the model: optimizer.averaged(model).")
        before = self.holds_average
        self._show(True)
        try:
            yield
        finally:
            self._show(before)

    def eval(self) -> None:
        """Leave the averaged weights in the parameters, as at the end of training."""
        self._show(True)

    def train(self) -> None:
        """Undo `eval`."""
        self._show(False)

    @torch.no_grad()
    def _show(self, averaged: bool) -> None:
        if averaged != self.holds_average and self.options.average:
            with self.engine.editing():
                for param, kept in self.state.items():
                    state.swap(param, kept, "average")
            self.holds_average = averaged

    @torch.no_grad()
    def snapshot(self) -> list[Tensor]:
        """A copy of the averaged weights in host memory, for `rewind`. Of sharded ones, this process's share."""
        return [self._average_of(param).to("cpu", copy=True) for param in self.engine.pieces or self._params()]

    def _average_of(self, param: Tensor) -> Tensor:
        return local(param if self.holds_average else self.state.get(param, {}).get("average", param))

    @torch.no_grad()
    def rewind(self, snapshot: Sequence[Tensor] | None = None) -> None:
        """Go back to the averaged weights, or to a `snapshot` of them, and drop the momentum."""
        params = self.engine.pieces or self._params()
        sources = list(map(self._average_of, params)) if snapshot is None else snapshot
        if [source.shape for source in sources] != [local(param).shape for param in params]:
            raise ValueError("This snapshot is of other parameters, or of another number of processes.")
        with self.engine.editing():
            for param, source in zip(params, sources, strict=True):
                kept = self.state.get(param, {})
                for target in (param, *(kept[key] for key in state.COPIES if key in kept)):
                    local(target).copy_(source)
                for key in kept.keys() & state.MOMENTA:
                    kept[key].zero_()
