"""The optimizer class: what users can ask of it. `step.py` has the update itself."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hf_emonavi.control import controller
from hf_emonavi.control.controller import Control
from hf_emonavi.control.options import NAMES, PER_GROUP, build, checked
from hf_emonavi.control.rate import HEAD
from hf_emonavi.control.troubles import troubles
from hf_emonavi.optim import backends, blocks, groups, state, stored
from hf_emonavi.optim.averaging import Averaging
from hf_emonavi.optim.backends import gpu
from hf_emonavi.optim.blocks import Block
from hf_emonavi.optim.groups import Part
from hf_emonavi.optim.move import direction_of
from hf_emonavi.optim.sharding.dtensor import local
from hf_emonavi.optim.sharding.engine import Engine, world_size
from hf_emonavi.optim.step import Step

_FROM_PRESET: Any = object()
_SHARDED = "A sharded load reads only the buffers that the new optimizer has: give it the saved betas and direction."
_HOW = "Call optimizer.observe(loss) between backward() and step(), or pass step() a closure."


class EmoNavi(Averaging):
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
        self.known = Control()  # `control`, but without a step that the device has yet to report
        self.engine = Engine()
        self.observed: Step | None = None
        self.in_flight: Step | None = None
        self.holds_average = False
        self.scales: tuple[float, ...] = ()
        self.factors: tuple[str, ...] = ()
        self._rates = {"base_lr": 0.0}
        self._warned: set[str] = set()
        self._marks: list[tuple[int, int] | None] = []
        self._agreed = False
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
        """The outputs of the layer that is marked as `head`. They are read from the last tensor of its group.

        With many, the layer's weight takes the matrix direction.
        """
        self.control = replace(self.control, rate=replace(self.control.rate, classes=max(int(classes), 1)))
        heads = [group for group in self.param_groups if groups.rate_group(group, self.options) == HEAD]
        wide = (param for group in heads for param in group["params"] if param.shape[:-1] == (classes,))
        self._mark(dict.fromkeys(wide, "A") if classes in groups.MATRIX_CLASSES else {})

    def find_lora(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Mark LoRA's factors for the matrix direction, by the names that PEFT gives them."""
        self._mark({param: factor for name, param in named_parameters if (factor := groups.factor_named(name))})

    def _mark(self, found: dict[Tensor, str]) -> None:
        if found:
            known = zip(self._params(), itertools.chain(self.factors, itertools.repeat("")), strict=False)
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
    def control(self) -> Control:
        """The controller's record, with every step taken so far."""
        self.catch_up()
        return self.known

    @control.setter
    def control(self, control: Control) -> None:
        self.catch_up()
        self.known = control

    @property
    def automatic(self) -> bool:
        """Whether any group has the automatic rate."""
        return any(group["automatic"] for group in self.param_groups)

    def observe(self, loss: float | Tensor) -> None:
        """Hand over the loss whose gradient the parameters now hold: after backward, before any clipping.

        With gradient accumulation, call it once, with the sum of the values that backward() was called on.
        Under `torch.distributed` every process must call it, each with its own loss.
        """
        if self.drop_observed():
            raise RuntimeError(
                "observe() was called twice for one update. Call it once, with the sum of the accumulated losses; "
                "to drop an update, call optimizer.zero_grad()."
            )
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"observe() takes one loss, not a tensor of shape {tuple(loss.shape)}.")
        if not (gathered := self.gather()):
            raise RuntimeError(f"No parameter has a gradient yet. {_HOW}")
        self._marks, self.observed = self._gradient_marks(), self.measure(loss, gathered)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, with the loss given to `observe` or returned by `closure`. A bad step changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if loss is not None and self.observed is None:
                self.observe(loss)
        with torch.no_grad():
            (self.engine.step or self._step)()
        return loss

    def _step(self) -> None:
        step, self.observed = self.observed or self._observe_nothing(), None
        if step is None:
            return
        marks, scale = self._gradient_marks(), getattr(self, "grad_scale", None)  # a GradScaler sets that
        unmoved = [param for param, mark in zip(self._params(), marks, strict=True) if mark is None]
        idle = [(param, self.state[param]) for param in unmoved if "average" in self.state.get(param, ())]
        changed = self.gather() if marks != self._marks else None
        step.decide(self.control, 1.0 if scale is None else float(scale), changed, may_defer=not idle)
        step.apply(step.blocks, idle)
        self.finish(step)

    def _observe_nothing(self) -> Step | None:
        gathered, self._marks = self.gather(), self._gradient_marks()
        # With a rate of 0 and gradients of 0, torch's checkpoint code only wants the state to exist.
        idle = not any(group["lr"] for group in self.param_groups)
        if not gathered or (idle and not any(grad.any() for block in gathered for grad in block.grads)):
            return None
        if self.automatic:
            raise RuntimeError(f"EmoNAVI needs the loss to find its rate. {_HOW}")
        self._warn_once(f"EmoNAVI took a step without a loss, so with a gain of 1. {_HOW}")
        return self.measure(None, gathered)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.drop_observed()
        super().zero_grad(set_to_none)

    def drop_observed(self) -> bool:
        """Forget an update that was observed but not taken, and say if it was sound. A bad one counts as skipped."""
        step, self.observed = self.observed, None
        if step is not None and (reason := step.skip_reason(self.control)):
            self.skip(reason)
            return False
        return step is not None

    def skip(self, reason: str) -> None:
        """Count an update that was left out."""
        self.control = controller.skip(self.control, reason)
        self._warn_of_troubles()

    # An engine that keeps the gradients itself calls these three, in place of `observe` and `step`.

    @torch.no_grad()
    def gather(self) -> list[Block]:
        self.catch_up()  # a vetoed step changes the tensors' counts
        return [block for part in self._parts() for block in blocks.gather(part, self.state, self.options)]

    @torch.no_grad()
    def measure(self, loss: float | Tensor | None, gathered: list[Block]) -> Step:
        if self.holds_average:
            raise RuntimeError("This gradient was taken at the averaged weights. Train outside optimizer.averaged().")
        options = self.options
        if not self._agreed and options.synchronize and world_size() > 1 and options.path in ("auto", gpu.PATH):
            gpu.agree({block.grads[0].device for block in gathered})
        self._agreed = True
        return Step(loss, gathered, self.engine.all_groups or self.param_groups, options)

    def finish(self, step: Step) -> None:
        step.close()
        self.in_flight = step
        if not step.deferred:
            self.catch_up()

    def catch_up(self) -> None:
        """Tell the controller of the last step, if it has yet to hear of it."""
        step, self.in_flight = self.in_flight, None
        if step is not None:
            self.known = step.learn(self.automatic)
            if not self.known.skips.reason:
                self._rates = {name: float(rate) for name, rate in step.rates.items()}
            self._warn_of_troubles()

    def _parts(self) -> Iterator[Part]:
        return groups.split(self.param_groups, self.scales, self.factors, self.options)

    def _gradient_marks(self) -> list[tuple[int, int] | None]:
        """Which tensors the gradients are, and how often they have been written to."""
        return [None if (grad := param.grad) is None else (id(grad), grad._version) for param in self._params()]

    def _warn_of_troubles(self) -> None:
        if reason := self.known.skips.reason:
            self._warn_once(f"EmoNAVI left out a step because {reason}. Its telemetry counts such steps as 'skipped'.")
        for trouble in troubles(self.known, self.automatic, self.options):
            self._warn_once(trouble)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    @torch.no_grad()
    def paths(self) -> list[str]:
        """The names of the paths that will update these parameters, if gradients have their parameters' dtypes."""
        part, weights = Part(self.defaults, []), map(local, self.engine.pieces or self._params())
        found = (Block(part, w.is_contiguous(), w.ndim > 1, weights=[w], grads=[w]) for w in weights)
        return sorted(
            {backends.choose(block, self.options, direction_of(block, 0, self.options)).PATH for block in found}
        )

    def uses_matrix_direction(self) -> bool:
        return any(part.rank_axes for part in self._parts())

    def set_epoch(self, epoch: int) -> None:
        """Say how many whole epochs are done, so that the brake can slow a run that sees its rows again."""
        if epoch != self.known.rate.epochs:
            self.control = replace(self.control, rate=replace(self.control.rate, epochs=int(epoch)))

    def observe_held_out(self, loss: float | Tensor) -> None:
        """Give the stop signal the held-out loss of the averaged weights, the same on every process."""
        if self.options.stop_rule == "plateau" and not (self.control.signed or self.options.signed_loss):
            self.control = controller.after_held_out(self.control, float(loss))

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

    def restart(self) -> None:
        """Begin a new stage from the averaged weights. The moments stay; the controller and average start afresh."""
        self.catch_up()
        self.eval()
        self.state.update({param: state.moments(kept) for param, kept in self.state.items()})
        self.control = controller.restarted(self.control)
        self.observed, self.holds_average, self._rates = None, False, {"base_lr": 0.0}

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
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
        self._refuse_other_member(saved)
        loaded = [{key: value for key, value in g.items() if key != stored.KEY} for g in state_dict["param_groups"]]
        restored, lacking = stored.states(state_dict, self.param_groups, saved)
        if lacking:
            self._warn_once(f"This EmoNAVI state lacks {', '.join(lacking)}, which starts afresh. {_SHARDED}")
        self.catch_up()
        # Not through torch, which would cast the moments of float16 weights to float16.
        super().load_state_dict({"state": {}, "param_groups": loaded})
        self.state.update(restored)
        self.adopt(saved)
        self.control, self._rates, self.holds_average = saved.control, saved.rates, saved.averaged
        self.observed = None
        if not self.engine.loads_weights_last:
            self.train()

    def adopt(self, saved: stored.Stored) -> None:
        """Take the saved options, and the saved roles of the tensors."""
        self._refuse_other_member(saved)
        self.options = replace(saved.options, path=self.options.path, synchronize=self.options.synchronize)
        self.scales, self.factors = saved.scales, saved.factors

    def _refuse_other_member(self, saved: stored.Stored) -> None:
        if (member := saved.options.member) != self.member:
            raise ValueError(f"This state was saved by emo{member}, and the optimizer is emo{self.member}.")

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        ours = ("options", "known", "engine", "observed", "in_flight", "holds_average", "scales", "factors")
        private = ("_rates", "_warned", "_marks", "_agreed")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in (*ours, *private)}}


def _rate_keys(lr: float | None) -> dict[str, Any]:
    return {"lr": 1.0 if lr is None else lr, "automatic": lr is None}
