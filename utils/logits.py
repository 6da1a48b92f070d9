"""The two operations on logits that take most of a loss's time, with their gradients written out."""

from typing import Any

import torch
from torch import Tensor


def objectness_and_rows(raw: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """From (batch, slots, 5 + classes), in float32: every slot's objectness, and the whole rows at flat `places`."""
    objectness, rows = _Take.apply(raw, places)
    return objectness, rows


class _Take(torch.autograd.Function):
    """Indexing twice would fill two gradients of the output's full size and add them: most of a loss's cost."""

    @staticmethod
    def forward(context: Any, raw: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(places)
        context.dtype = raw.dtype
        return raw[..., 4].to(torch.float32, copy=True), raw.flatten(0, 1).index_select(0, places).float()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        objectness, rows = gradients
        whole = rows.new_zeros((*objectness.shape, rows.shape[1]), dtype=context.dtype)
        whole[..., 4] = objectness
        # Unlike index_put_, this sums a shared slot's gradients in the same order on every run.
        whole.flatten(0, 1).index_add_(0, context.saved_tensors[0], rows.to(context.dtype))
        return whole, None


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Binary, per element, with no gradient for the target."""
    loss: Tensor = _CrossEntropy.apply(logits, target)
    return loss


class _CrossEntropy(torch.autograd.Function):
    """Torch's own goes through log1p, which on a CPU costs several times all the passes here."""

    @staticmethod
    def forward(context: Any, logits: Tensor, target: Tensor) -> Tensor:
        context.save_for_backward(logits, target)
        magnitude = logits.abs()
        linear = (0.5 - target).mul_(logits).add_(magnitude, alpha=0.5)  # max(x, 0) - x * target
        return linear.sub_(magnitude.sigmoid_().log_())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        logits, target = context.saved_tensors
        return logits.sigmoid().sub_(target).mul_(gradients[0]), None
