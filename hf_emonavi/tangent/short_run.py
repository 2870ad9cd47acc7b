"""A short LoRA run as a function of its weights, so that it can be differentiated, or trained plainly to compare."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import set_seed

from hf_emonavi.optim import CLASSES
from hf_emonavi.optim.groups import factor_named
from hf_emonavi.tangent import Trace, trace
from hf_emonavi.tangent.training import Run
from hf_emonavi.trainer.head import output_layer
from hf_emonavi.training.forward import Forward
from hf_emonavi.training.job import Job
from hf_emonavi.training.trainable import build_model

Weights = dict[str, Tensor]

SWEPT = (0.1, 0.5, 2.0)  # multiples of the rate


@dataclass
class Course:
    """Step by step. Derivatives are by the log of the rate."""

    losses: list[float] = field(default_factory=list)
    loss_slopes: list[float] = field(default_factory=list)
    sensitivities: list[float] = field(default_factory=list)  # ‖dw‖ over the distance from the start
    kappas: list[float] = field(default_factory=list)


class Sweep(NamedTuple):
    """Held-out losses: before training, and after plain runs at other rates."""

    start: float
    tenth: float  # since a rate that is far too high does no better at half
    half: float
    twice: float


@dataclass(frozen=True)
class Probed:
    trace: Trace
    course: Course
    held_out_loss: float
    held_out_slope: float  # by the log of the rate
    sweep: Sweep | None = None  # only for an unstable run, whose slope says nothing


class ShortRun:
    """A tangent costs far more per operation than per element, so the trained tensors lie end to end in one vector,
    and a classifier's output layer in another. Only LoRA's factors stay apart, for their matrix direction. Dropout
    is off, so that a step's loss depends on the weights alone."""

    def __init__(self, job: Job, steps: int) -> None:
        set_seed(job.args.seed)
        self.job, self.steps, self.rows = job, steps, job.args.per_device_train_batch_size
        self.model = build_model(job).to(job.args.device).eval()
        layer = output_layer(self.model)
        head, self.classes = (set(layer.parameters()), layer.out_features) if layer else (set(), 0)
        self.parts: dict[str, Weights] = {}
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                part = name if factor_named(name) and param.ndim == 2 else "head" if param in head else "body"
                self.parts.setdefault(part, {})[name] = param.detach()
        self.start = {part: torch.cat([w.flatten() for w in named.values()]) for part, named in self.parts.items()}
        self.start |= {part: named[part].clone() for part, named in self.parts.items() if part in named}
        self.epoch_steps = math.ceil(len(job.corpus.train) / self.rows)
        self.forward = Forward(self.model, job.base.pad_token_id(), job.args.device)

    def _summed_loss(self, weights: Weights, examples: list[Any]) -> tuple[Tensor, int]:
        named: Weights = {}
        for part, originals in self.parts.items():
            pieces = weights[part].flatten().split([w.numel() for w in originals.values()])
            named |= {name: piece.view_as(w) for (name, w), piece in zip(originals.items(), pieces, strict=True)}
        # The fused kernels of attention carry no tangent.
        with (
            sdpa_kernel(SDPBackend.MATH),
            self.forward.through(lambda **inputs: functional_call(self.model, named, (), inputs)),
        ):
            return self.job.task.score(self.forward, examples)[0].sum(), sum(map(self.job.task.count, examples))

    def loss_of(self, weights: Weights, step: int) -> Tensor:
        epoch, number = divmod(step, self.epoch_steps)
        train = self.job.corpus.train
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(self.job.args.seed + epoch))
        total, count = self._summed_loss(weights, [train[row] for row in order.split(self.rows)[number].tolist()])
        return total / count

    def _held_out_batches(self) -> Iterator[list[Any]]:
        held_out = self.job.corpus.held_out
        for first in range(0, len(held_out), self.rows):
            yield [held_out[row] for row in range(first, min(first + self.rows, len(held_out)))]

    def held_out_loss(self, weights: Weights) -> float:
        """It also leaves its gradient in those of the weights that require one."""
        total, labels = 0.0, 0
        for examples in self._held_out_batches():
            summed, count = self._summed_loss(weights, examples)
            if summed.requires_grad:
                summed.backward()
            total, labels = total + summed.item(), labels + count
        for weight in weights.values():
            if weight.grad is not None:
                weight.grad /= labels
        return total / labels

    def train(self, member: str, multiplier: float = 1.0, **options: Any) -> float:
        """The held-out loss after a plain run with the real optimizer, at this multiple of the rate."""
        weights = {part: start.clone().requires_grad_() for part, start in self.start.items()}
        by_role = {head: [item for item in weights.items() if (item[0] == "head") == head] for head in (False, True)}
        groups = [{"params": named, "head": head} for head, named in by_role.items() if named]
        optimizer = CLASSES[member](groups, **options)
        optimizer.set_classes(self.classes)
        for group in optimizer.param_groups:
            group["lr"] *= multiplier
        for step in range(self.steps):
            optimizer.zero_grad()
            optimizer.set_epoch(step // self.epoch_steps)
            loss = self.loss_of(weights, step)
            loss.backward()
            optimizer.observe(loss)
            optimizer.step()
        optimizer.eval()
        return self.held_out_loss({part: weight.detach() for part, weight in weights.items()})

    def sweep(self, **options: Any) -> Sweep:
        trained = [self.train(multiplier=multiplier, **options) for multiplier in SWEPT]
        return Sweep(self.held_out_loss(self.start), *trained)

    def probe(self, on_step: Callable[[], object], **options: Any) -> Probed:
        course, rate = Course(), options["lr"] or 1.0
        last_loss = [0.0, 0.0]

        def loss_of(weights: Weights, step: int) -> Tensor:
            loss = self.loss_of(weights, step)
            last_loss[:] = (0.0 if part is None else part.item() for part in forward_ad.unpack_dual(loss))
            return loss

        def watch(run: Run) -> None:
            if len(course.losses) < self.steps:  # any later run is one at a neighbouring rate
                pairs = {part: forward_ad.unpack_dual(weight) for part, weight in run.weights.items()}
                # In the 1-norm: Adam gives a huge tangent to the few entries whose gradient happens to be near 0.
                travelled = sum((w - self.start[part]).abs().sum().item() for part, (w, _) in pairs.items())
                moved = sum(dw.abs().sum().item() for _, dw in pairs.values() if dw is not None)
                course.sensitivities.append(rate * moved / travelled if travelled else 0.0)
                course.losses.append(last_loss[0])
                course.loss_slopes.append(rate * last_loss[1])
                course.kappas.append(float(run.control.rate.noise))
                on_step()

        known = {"epoch_steps": self.epoch_steps, "head": ["head"], "classes": self.classes}
        traced = trace(loss_of, self.start, self.steps, watch=watch, **known | options)
        result = {part: weight.clone().requires_grad_() for part, weight in traced.value.items()}
        loss = self.held_out_loss(result)
        slope = sum(float((w.grad * traced.tangent[part]).sum()) for part, w in result.items() if w.grad is not None)
        return Probed(traced, course, loss, rate * slope)
