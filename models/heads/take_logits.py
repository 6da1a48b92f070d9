"""Taking what a loss needs from a head's raw predictions, with one gradient of their full size."""

from typing import Any

import torch
from torch import Tensor


def take_logits(raw: Tensor, dense_columns: int | slice, flat_slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return those columns of every slot, and the whole rows of those slots, in float32."""
    taken: tuple[Tensor, Tensor] = _TakeLogits.apply(raw, dense_columns, flat_slots)
    return taken


class _TakeLogits(torch.autograd.Function):
    """Indexing twice would fill two gradients of the full size and add them, which is most of a loss's cost."""

    @staticmethod
    def forward(context: Any, raw: Tensor, dense_columns: int | slice, flat_slots: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(flat_slots)
        context.dense_columns = dense_columns
        context.shape = raw.shape
        context.dtype = raw.dtype
        dense = raw[..., dense_columns].to(torch.float32, copy=True)
        rows = raw.flatten(0, 1).index_select(0, flat_slots).float()
        return dense, rows

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        dense, rows = gradients
        whole = rows.new_zeros(context.shape, dtype=context.dtype)
        whole[..., context.dense_columns] = dense
        # Unlike index_put_, this sums a shared slot's gradients in the same order on every run.
        whole.flatten(0, 1).index_add_(0, context.saved_tensors[0], rows.to(context.dtype))
        return whole, None, None
