"""How large a batch a device can hold. Linux kills a process that overfills memory, with no error to explain it."""

import torch
from torch import Tensor

from ioulab.models.network import PROBE_SIZE, Network


def largest_batch(network: Network, image_size: float, precision: str, free: float) -> int:
    """The batch whose saved activations alone would fill `free` bytes. A step needs somewhat more than those."""
    per_image = _saved_values(network) * (image_size / PROBE_SIZE) ** 2 * getattr(torch, precision).itemsize
    return int(free // per_image)


def _saved_values(network: Network) -> int:
    """How many activations the backward pass keeps of one small image."""
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.eval()(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))
    network.train()
    return sum(tensor.numel() for tensor in saved.values())
