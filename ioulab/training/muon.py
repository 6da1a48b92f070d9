"""Muon for convolution kernels: momentum whose update is made near-orthogonal.

torch.optim.Muon takes only matrices, one at a time. It also always iterates in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

ITERATIONS = 4
# The published Newton-Schulz coefficients, as in torch.optim.Muon.
LINEAR = 3.4445
CUBIC = -4.7750
QUINTIC = 2.0315


class Muon(torch.optim.Optimizer):
    """Treats each kernel as a matrix with a row per output channel, and orthogonalises its update in `dtype`."""

    def __init__(self, kernels: ParamsT, lr: float, momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for kernel in group["params"]:
                if kernel.grad is not None:
                    by_shape[kernel.shape].append(kernel)
            for kernels in by_shape.values():
                self._update(kernels, group["lr"], group["momentum"], group["weight_decay"])

    def _update(self, kernels: list[Tensor], lr: float, momentum: float, weight_decay: float) -> None:
        """Step kernels of one shape together. They share a momentum buffer and every matrix product."""
        # The permutation is the order in which channels-last kernels lie in memory.
        gradients = torch.stack([kernel.grad.permute(0, 2, 3, 1) for kernel in kernels if kernel.grad is not None])
        state = self.state[kernels[0]]
        if not state:
            state["average"] = torch.zeros_like(gradients)
        state["average"].lerp_(gradients, 1 - momentum)
        nesterov = gradients.lerp_(state["average"], momentum).flatten(2)
        rows, columns = nesterov.shape[1:]
        shape_scale = max(1, rows / columns) ** 0.5
        updates = orthogonalise(nesterov, self.dtype).reshape(gradients.shape).permute(0, 1, 4, 2, 3)
        for kernel, update in zip(kernels, updates, strict=True):
            if weight_decay:
                kernel.mul_(1 - lr * weight_decay)
            kernel.add_(update, alpha=-lr * shape_scale)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the (n, rows, columns) matrices with every singular value pushed towards 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    result: Tensor = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(ITERATIONS):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        result = torch.baddbmm(result, polynomial, result, beta=LINEAR)
    return result
