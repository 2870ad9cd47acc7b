"""The optimizers under comparison, each as arguments of the stock Trainer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

import hf_emonavi  # noqa: F401

WARMUP = 0.1  # of the run

_OUR_OPTIONS = {
    "emonavi": "",
    "paper": "preset=paper",
    "no-sigma": "alpha=0",
    "no-average": "average=False",
    "no-kappa": "steer=False",
    "no-head": "head_rate=False",
    "no-pace": "paced=False",
    "no-brake": "brake=False",
}


class FlatProdigy(Prodigy):
    """`prodigyopt` on one buffer that holds every weight.

    The result is the same, as its sums run over all weights. On separate tensors it waits for the GPU twice for each.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.weights = list(weights)
        self.flat = torch.nn.utils.parameters_to_vector(self.weights).detach()
        torch.nn.utils.vector_to_parameters(self.flat, self.weights)
        super().__init__([self.flat], lr=1.0, use_bias_correction=True, safeguard_warmup=True)

    def step(self, closure: None = None) -> None:
        self.flat.grad = torch.nn.utils.parameters_to_vector(weight.grad for weight in self.weights)
        super().step()


def training_arguments(method: str, rate: float | None) -> dict[str, Any]:
    if method in _OUR_OPTIONS:
        return {"optim": "emonavi", "optim_args": _OUR_OPTIONS[method]}
    return {
        "adamw": {"learning_rate": rate, "warmup_steps": WARMUP},
        "adamw-average": {"optim": "emonavi", "optim_args": f"alpha=0, lr={rate}", "warmup_steps": WARMUP},
        "adamw-default": {},
        "prodigy": {"warmup_steps": WARMUP},
        "schedulefree": {"lr_scheduler_type": "constant"},
        "schedulefree-tuned": {"lr_scheduler_type": "constant"},
    }[method]


def peer_optimizer(method: str, rate: float | None, steps: int, model: torch.nn.Module) -> torch.optim.Optimizer | None:
    """The optimizer from a peer's own package, or None where Trainer builds it."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if method == "prodigy":
        return FlatProdigy(weights)
    if method.startswith("schedulefree"):
        return AdamWScheduleFree(weights, warmup_steps=round(WARMUP * steps), **({"lr": rate} if rate else {}))
    return None
