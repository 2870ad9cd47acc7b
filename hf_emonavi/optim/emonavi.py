"""The optimizer class: the order of events in an update, and what users can ask of it."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from hf_emonavi.control import controller, stop
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import NAMES, PER_GROUP, build, checked
from hf_emonavi.control.rate import Sums
from hf_emonavi.control.troubles import troubles
from hf_emonavi.optim import blocks, groups, state, stored, update
from hf_emonavi.optim.blocks import Block, Marks
from hf_emonavi.optim.engine import Engine, shard_count
from hf_emonavi.optim.groups import Group
from hf_emonavi.optim.move import Move, base_rate
from hf_emonavi.optim.update import Observed

_FROM_PRESET: Any = object()
_HOW = "Call optimizer.observe(loss) between backward() and step(), or pass step() a closure."


class EmoNavi(torch.optim.Optimizer):
    """Adam, with a step of η₀ · (1 − |σ|): σ is read from the loss, and η₀ is found from the run unless `lr` is given.

    Args:
        params: Parameters, or groups of them. A group may set its own `lr`, `betas`, `eps` and `weight_decay`,
            `head=True` if it is a classifier's output layer, and `lora="A"` or `"B"` if it holds such factors.
        lr: A fixed rate, or None for the automatic one, which is the default.
        **options: `preset="paper"` for the published defaults, and any field of `hf_emonavi.control.options.Options`,
            such as `betas`, `eps`, `weight_decay`, `alpha`, `max_grad_norm` and `average`.

    >>> weight = torch.zeros(3, requires_grad=True)
    >>> optimizer = EmoNavi([weight])
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     loss = (weight - 5).square().sum()
    ...     loss.backward()
    ...     optimizer.observe(loss)
    ...     optimizer.step()
    >>> with optimizer.averaged():
    ...     weight.detach().round()
    tensor([5., 5., 5.])
    """

    member = "navi"
    # Has a GradScaler tell step() of its scale, so that a loop that leaves out unscale_() still trains correctly.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, lr: float | None = _FROM_PRESET, **options: Any) -> None:
        self.options = build(options if lr is _FROM_PRESET else {**options, "lr": lr}, self.member)
        self.control = Control()
        self.engine = Engine()
        self.observed: Observed | None = None
        self.holds_average = False
        self.scales: tuple[float, ...] = ()
        self.factors: tuple[str, ...] = ()
        self._rates = {"base_lr": 0.0}
        self._warned: set[str] = set()
        self._gatherer = blocks.Gatherer()
        defaults = {name: getattr(self.options, name) for name in PER_GROUP}
        super().__init__(params, {**defaults, **_rate_keys(self.options.lr), "head": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in param_group.keys() & NAMES:
            value = param_group[name] = checked(name, param_group[name])
            if name not in PER_GROUP and value != getattr(self.options, name):
                raise ValueError(f"{name} applies to the whole optimizer. A group may set {', '.join(PER_GROUP)}.")
        if "lr" in param_group and "automatic" not in param_group:
            param_group.update(_rate_keys(param_group["lr"]))
        if param_group.get("lora", "A") not in groups.RANK_AXES:
            raise ValueError(f"A group's lora must be 'A' or 'B', not {param_group['lora']!r}.")
        super().add_param_group(param_group)
        self.find_lora(zip(param_group.get("param_names", ()), param_group["params"], strict=False))
        if param_group["head"] and param_group["params"]:
            self.set_classes(len(torch.atleast_1d(param_group["params"][-1])))

    def set_classes(self, classes: int) -> None:
        """The outputs of the layer that is marked as `head`. They are read from the last tensor of its group."""
        self.control = replace(self.control, classes=max(int(classes), 1))

    def find_lora(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Mark LoRA's factors for the matrix direction, by the names that PEFT gives them."""
        if found := {param: factor for name, param in named_parameters if (factor := groups.factor_named(name))}:
            known = itertools.zip_longest(self._params(), self.factors, fillvalue="")
            self.factors = tuple(found.get(param, factor) for param, factor in known)

    def pace_by_size(self, params: Iterable[Tensor]) -> None:
        """From now on, make the automatic rate of these parameters proportional to the size that each has now."""
        chosen = set(params) if self.options.paced else set()
        sizes = [
            groups.size(param) if param in chosen and group["automatic"] and not group["head"] else 0.0
            for group in self.param_groups
            for param in group["params"]
        ]
        self.scales = groups.from_sizes(sizes) if any(sizes) else ()

    @property
    def automatic(self) -> bool:
        """Whether any group has the automatic rate."""
        return any(group["automatic"] for group in self.param_groups)

    def observe(self, loss: float | Tensor) -> None:
        """Hand over the loss whose gradient the parameters now hold: after backward, before any clipping.

        With gradient accumulation, call it once, with the sum of the values that backward() was called on.
        Under `torch.distributed` every process must call it, each with its own loss.
        """
        if (earlier := self.observed) is not None and earlier.flaw is None:
            raise RuntimeError(
                "observe() was called twice for one update. Call it once, with the sum of the accumulated losses; "
                "to drop an update, call optimizer.zero_grad()."
            )
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"observe() takes one loss, not a tensor of shape {tuple(loss.shape)}.")
        with torch.no_grad():
            gathered = self._gather()
            if not gathered:
                raise RuntimeError(f"No parameter has a gradient yet. {_HOW}")
            update.defer_slopes(gathered, self.options)
            self.observe_blocks(float(loss), gathered)

    def observe_blocks(self, loss: float | None, gathered: list[Block]) -> None:
        """`observe`, for an engine that keeps the gradients itself."""
        if self.holds_average:
            raise RuntimeError("This gradient was taken at the averaged weights. Train outside optimizer.averaged().")
        mean_loss, sums = update.measure(loss or 0.0, gathered, self._rate_groups(), self.options)
        self.observed = self._judged(None if loss is None else mean_loss, sums, gathered, self._marks())

    def _judged(self, loss: float | None, sums: Sums, gathered: list[Block], marks: Marks) -> Observed:
        flaw = controller.flaw(self.control, loss, sums, self.options)
        if flaw:
            self.skip(flaw)
        return Observed(loss, sums, flaw, [] if flaw else gathered, marks)

    def _rate_groups(self) -> list[str]:
        return sorted({groups.rate_group(group, self.options) for group in self.engine.all_groups or self.param_groups})

    def take_observed(self) -> Observed | None:
        observed, self.observed = self.observed, None
        return observed

    def skip(self, reason: str) -> None:
        """Count an update that was left out."""
        self.control = controller.skip(self.control, reason)
        self._warn_once(f"EmoNAVI left out a step because {reason}. Its telemetry counts such steps as 'skipped'.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, with the loss given to `observe` or returned by `closure`. A bad step changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if loss is not None and self.observed is None:
                self.observe(loss)
        with torch.no_grad():
            if self.engine.step is not None:
                self.engine.step()
                return loss
            if self.observed is None:
                self._observe_nothing()
            observed = self.take_observed()
            if observed is None or observed.flaw:
                return loss
            gathered, norm = observed.blocks, observed.sums.l2
            if self._marks() != observed.marks:  # the caller may have clipped too: do not clip twice
                gathered = self._gather()
                if late := any(block.late_slope for block in observed.blocks):
                    update.defer_slopes(gathered, self.options)
                if late or controller.clip_divisor(norm, self.options) > 1:
                    norm = update.measure(0.0, gathered, self._rate_groups(), self.options)[1].l2
            late_slope = self.apply(self.begin_update(observed, norm), gathered)
            self.end_update(observed, late_slope * observed.norm / norm if norm else 0.0)  # as before any such clip
        return loss

    def begin_update(self, observed: Observed, norm: float) -> float:
        """Advance the controller. Returns the divisor that unscales, clips and weighs a gradient of this norm."""
        scale = self._scale()
        self.control = controller.decide(self.control, self.options, observed.loss, observed.loss is not None)
        self._note_rates(self.engine.all_groups or self.param_groups)
        return scale * controller.clip_divisor(norm / scale, self.options)

    def end_update(self, observed: Observed, late_slope: float = 0.0) -> None:
        if observed.loss is not None:
            scale, sums = self._scale(), observed.sums
            sums = Sums(
                {name: l1 / scale for name, l1 in sums.l1.items()}, sums.l2 / scale, (sums.slope + late_slope) / scale
            )
            self.control = controller.learn(self.control, observed.loss, sums, self.automatic, self.options)
        for trouble in troubles(self.control, self.automatic, self.options):
            self._warn_once(trouble)

    def _scale(self) -> float:
        """What a GradScaler has multiplied the gradient by."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def _note_rates(self, groups: Sequence[Group]) -> None:
        first = {group["head"]: group for group in reversed(groups)}
        self._rates = {"base_lr": float(base_rate(first.get(False, groups[0]), self.control, self.options))}
        if len(first) == 2:
            self._rates["head_lr"] = float(base_rate(first[True], self.control, self.options))

    def apply(self, divisor: float, gathered: list[Block] | None = None) -> float:
        """Move the weights that the groups now hold, and return the late slope. ZeRO does this a slice at a time."""
        for param in self._idle():
            update.average_idle(param, self.state[param], self.control)
        return sum(update.apply(block, self.control, divisor, self.options) for block in gathered or self._gather())

    def _idle(self) -> list[Tensor]:
        return [param for param in self._params() if param.grad is None and self.state.get(param)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.take_observed()
        super().zero_grad(set_to_none)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _marks(self) -> Marks:
        return [None if (grad := param.grad) is None else (id(grad), grad._version) for param in self._params()]

    def _parts(self) -> Iterator[Group]:
        return groups.split(self.param_groups, self.scales, self.factors)

    def _gather(self) -> list[Block]:
        parts = enumerate(self._parts())
        return [block for index, part in parts for block in self._gatherer(index, part, self.state, self.options)]

    def uses_matrix_direction(self) -> bool:
        return any(groups.rank_axis(part, self.options) is not None for part in self._parts())

    def _observe_nothing(self) -> None:
        gathered = self._gather()
        # With a rate of 0 and gradients of 0, torch's checkpoint code only wants the state to exist.
        idle = not any(group["lr"] for group in self.param_groups)
        if not gathered or (idle and not any(grad.any() for block in gathered for grad in block.grads)):
            return
        if self.automatic:
            raise RuntimeError(f"EmoNAVI needs the loss to find its rate. {_HOW}")
        self._warn_once(f"EmoNAVI took a step without a loss, so with a gain of 1. {_HOW}")
        self.observe_blocks(None, gathered)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def paths(self) -> list[str]:
        """The names of the paths that will update these parameters, if gradients have their parameters' dtypes."""
        with torch.no_grad():
            weights = [state.local(param) for param in self.engine.pieces or self._params()]
        found = (Block({}, weight.is_contiguous(), weights=[weight], grads=[weight]) for weight in weights)
        move = Move.of(self.defaults, False, self.control, 1.0, self.options)
        return sorted({update.path_name(block, move, self.options) for block in found})

    def set_epoch(self, passes: int) -> None:
        """Say how many whole passes over the data are done, so that memorising can be told from learning."""
        self.control = replace(self.control, passes=int(passes))

    def observe_held_out(self, loss: float | Tensor) -> None:
        """Give the stop signal the held-out loss of the averaged weights, the same on every process."""
        if self.options.stop_rule == "plateau" and not (self.control.signed or self.options.signed_loss):
            self.control = replace(
                self.control, stop=stop.after_held_out(self.control.stop, self.control.steps, float(loss))
            )

    @property
    def stop_reason(self) -> str | None:
        """Why more training is not worth it, once that is so."""
        return self.control.stop.reason

    @property
    def should_stop(self) -> bool:
        return self.stop_reason is not None

    def telemetry(self) -> dict[str, float]:
        """The last update in numbers. The rates are those of the first group, and of the first head."""
        control = self.control
        return {
            "sigma": control.sigma,
            "gain": control.gain,
            "ema_short": control.signal.short,
            "ema_long": control.signal.long,
            **self._rates,
            "step_size": 0.0 if control.skips.reason else self._rates["base_lr"] * control.gain,
            "settled": float(self.should_stop),
            "skipped": float(control.skips.total),
        }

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
        return state.local(param if self.holds_average else self.state.get(param, {}).get("average", param))

    @torch.no_grad()
    def rewind(self, snapshot: Sequence[Tensor] | None = None) -> None:
        """Go back to the averaged weights, or to a `snapshot` of them, and drop the momentum."""
        params = self.engine.pieces or self._params()
        sources = list(map(self._average_of, params)) if snapshot is None else snapshot
        if [source.shape for source in sources] != [state.local(param).shape for param in params]:
            raise ValueError("This snapshot is of other parameters, or of another number of processes.")
        with self.engine.editing():
            for param, source in zip(params, sources, strict=True):
                kept = self.state.get(param, {})
                for target in (param, *(kept[key] for key in ("average", "shadow") if key in kept)):
                    state.local(target).copy_(source)
                state.clear_momentum(kept)

    def restart(self) -> None:
        """Begin a new stage from the averaged weights. The moments stay; the controller and average start afresh."""
        self.eval()
        self.state.update({param: state.moments(kept) for param, kept in self.state.items()})
        self.control = controller.restarted(self.control)
        self.observed, self.holds_average, self._rates = None, False, {"base_lr": 0.0}

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        text = stored.dump(
            stored.Stored(self.options, self.control, self._rates, self.holds_average, self.scales, self.factors)
        )
        for group in state_dict["param_groups"]:
            group[stored.KEY] = text
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state and the saved options. Load the model's weights first."""
        saved = stored.load(state_dict["param_groups"])
        if saved.options.member != self.member:
            raise ValueError(
                f"This state was saved by emo{saved.options.member}, and the optimizer is emo{self.member}."
            )
        loaded = [{key: value for key, value in g.items() if key != stored.KEY} for g in state_dict["param_groups"]]
        if [len(group["params"]) for group in loaded] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("This optimizer state is for another model: its groups have other numbers of parameters.")
        keys = dict(zip(self._params(), (key for group in loaded for key in group["params"]), strict=True))
        ours = [{**group, "params": own["params"]} for group, own in zip(loaded, self.param_groups, strict=True)]
        restored = {}
        for part in groups.split(ours, saved.scales, saved.factors):
            for param in part["params"]:
                if kept := state_dict["state"].get(keys[param]):
                    restored[param] = dict(kept)
                    state.prepare(param, restored[param], part, saved.options)
        # Not through torch, which would cast the moments of float16 weights to float16.
        super().load_state_dict({"state": {}, "param_groups": loaded})
        self.state.update(restored)
        self.options = replace(saved.options, path=self.options.path, synchronize=self.options.synchronize)
        self.control, self._rates, self.holds_average = saved.control, saved.rates, saved.averaged
        self.observed, self.scales, self.factors = None, saved.scales, saved.factors
        self._gatherer = blocks.Gatherer()
        if not self.engine.loads_weights_last:
            self.train()

    def __getstate__(self) -> dict[str, Any]:
        ours = ("options", "control", "engine", "observed", "holds_average", "scales", "factors", "_rates", "_warned")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in ours}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gatherer = blocks.Gatherer()


def _rate_keys(lr: float | None) -> dict[str, Any]:
    return {"lr": 1.0 if lr is None else lr, "automatic": lr is None}
