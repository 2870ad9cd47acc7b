"""A language model's loss, a few tokens at a time, so that the logits of a whole batch never exist."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_LOGITS = {"cpu": 2**24, "cuda": 2**27}  # in one chunk


def has_plain_logits(model: Any, head: nn.Module) -> bool:
    """Whether the model returns its output layer's numbers as they are. Gemma 2 caps them, and Cohere scales them."""
    sent: list[Tensor] = []

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        sent.append(torch.linspace(-50, 50, output.numel()).to(output).view_as(output))
        return sent[-1].clone()

    ones = torch.ones((1, 2), dtype=torch.long, device=model.device)
    training = {module: module.training for module in model.modules()}
    with torch.no_grad(), head.register_forward_hook(replace):
        logits = model.eval()(input_ids=ones, attention_mask=ones).logits
    for module, mode in training.items():
        module.training = mode
    return len(sent) == 1 and torch.equal(logits.float(), sent[0].float())


def tokens_per_chunk(head: Any, device: torch.device) -> int:
    return max(1, MOST_LOGITS.get(device.type, MOST_LOGITS["cpu"]) // int(head.out_features))


def token_losses(head: nn.Module, hidden: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The sum of the losses, which can be differentiated, and each of them, which cannot.

    Each chunk's gradient is taken at once, so unlike checkpointing this computes no logit twice.
    """
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    wanted = torch.is_grad_enabled() and (hidden.requires_grad or bool(weights))
    size, losses, by_hidden = tokens_per_chunk(head, hidden.device), [], []
    by_weights: list[Tensor] = []
    for part, target in zip(hidden.detach().split(size), targets.split(size), strict=True):
        logits = head.forward(part.requires_grad_(wanted))
        loss = functional.cross_entropy(logits.float(), target, reduction="none", label_smoothing=smoothing)
        del logits
        if wanted:
            of_part, *of_weights = torch.autograd.grad(loss.sum(), [part, *weights])
            by_hidden.append(of_part)
            by_weights = list(map(Tensor.add_, by_weights, of_weights)) if by_weights else of_weights
        losses.append(loss.detach())
    each = torch.cat(losses)
    if not wanted:
        return each.sum(), each
    return _Differentiated.apply(each.sum(), [torch.cat(by_hidden), *by_weights], hidden, *weights), each


class _Differentiated(torch.autograd.Function):
    """A value whose gradient by each input is known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[0] for gradient in ctx.saved_tensors)
