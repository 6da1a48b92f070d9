"""Binary cross-entropy on logits, with its gradient written out for speed."""

from typing import Any

import torch
from torch import Tensor


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the binary cross-entropy of each element. The target gets no gradient."""
    loss: Tensor = _CrossEntropy.apply(logits, target)
    return loss


class _CrossEntropy(torch.autograd.Function):
    """Avoids the log1p in torch's own version, which on a CPU costs several times as much as all the steps here."""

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
