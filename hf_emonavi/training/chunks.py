"""A language model's loss, a few tokens at a time, so that the logits of a whole batch never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

MOST_LOGITS = {"cpu": 2**24, "cuda": 2**26}  # in one chunk
CACHED_LOGITS = 2**18  # A CPU takes the softmax of this many at a time, which stay in its cache.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's numbers: Cohere and Granite scale them, and Gemma caps them."""

    classes: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def tokens_per_chunk(self, device: torch.device) -> int:
        return max(1, MOST_LOGITS.get(device.type, MOST_LOGITS["cpu"]) // self.classes)


def find_transform(logits_of_trial: Callable[[], Tensor], head: nn.Module, config: Any) -> LogitTransform | None:
    """Put known numbers in place of the output layer's, and see whether the configuration explains what comes out."""
    sent: list[Tensor] = []

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        sent.append(torch.linspace(-50, 50, output.numel()).to(output).view_as(output))
        return sent[-1].clone()

    with head.register_forward_hook(replace):
        logits = logits_of_trial().float()
    if len(sent) != 1 or sent[0].shape != logits.shape:
        return None
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    classes = logits.shape[-1]
    known = (LogitTransform(classes), LogitTransform(classes, scale, getattr(config, "final_logit_softcapping", None)))
    rounding = 2 * torch.finfo(sent[0].dtype).eps
    return next(
        (transform for transform in known if torch.allclose(transform(sent[0]).float(), logits, rounding, 0)), None
    )


def token_losses(
    forward: Callable[[Tensor], Tensor],
    head: nn.Module,
    transform: LogitTransform,
    hidden: Tensor,
    ids: Tensor,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A zero to stand in for the logits, which has the gradient of the summed loss once transformed; each loss;
    and outside training, whether each token is the likeliest.

    The zero leaves through the model's output, where DDP, FSDP and ZeRO start their backward pass. Each chunk's
    gradient is taken at once, so unlike checkpointing this computes no logit twice.
    """
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    wanted = torch.is_grad_enabled() and (hidden.requires_grad or bool(weights))
    size, losses, hits, by_hidden = transform.tokens_per_chunk(hidden.device), [], [], []
    by_weights: list[Tensor] = []
    for part, target in zip(hidden.detach().split(size), ids.split(size), strict=True):
        logits = transform(forward(part.requires_grad_(wanted)))
        by_logits = logits.detach()
        if not torch.is_grad_enabled():
            hits.append(logits.argmax(-1) == target)
        losses.append(_cross_entropy(by_logits, target, smoothing, wanted))
        if wanted:
            of_part, *of_weights = torch.autograd.grad(logits, [part, *weights], by_logits, materialize_grads=True)
            by_hidden.append(of_part)
            by_weights = list(map(Tensor.add_, by_weights, of_weights)) if by_weights else of_weights
        del logits, by_logits
    each = torch.cat(losses)
    zero = each.new_zeros((1, 1, 1))
    if wanted:
        zero = _Differentiated.apply(zero, [torch.cat(by_hidden), *by_weights], hidden, *weights) / transform.scale
    return zero, each, torch.cat(hits) if hits else None


def _cross_entropy(logits: Tensor, ids: Tensor, smoothing: float, differentiate: bool) -> Tensor:
    """Each row's loss. The gradient of their sum overwrites the logits: autograd would make five fp32 copies."""
    classes = logits.shape[-1]
    rows = max(1, CACHED_LOGITS // classes) if logits.is_cpu else len(logits)
    losses = []
    for part, target in zip(logits.split(rows), ids[:, None].split(rows), strict=True):
        logs = part.log_softmax(-1, dtype=torch.float32)
        loss = -logs.gather(1, target)[:, 0]
        losses.append(loss.lerp(-logs.mean(-1), smoothing) if smoothing else loss)
        if differentiate:
            logs.exp_().scatter_add_(1, target, torch.full_like(target, smoothing - 1, dtype=logs.dtype))
            part.copy_(logs.sub_(smoothing / classes) if smoothing else logs)
    return torch.cat(losses)


class _Differentiated(torch.autograd.Function):
    """A value whose gradient by each input is known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[0].reshape(()) for gradient in ctx.saved_tensors)
