"""What a run needs of memory. Linux kills a process that overfills it, with no error to explain why."""

import torch
from torch import Tensor

from ioulab.machine import free_ram
from ioulab.models.network import PROBE_SIZE, Network

RAM_CACHE_SHARE = 0.5  # of what is free


def cache_room(processes: int = 1) -> int:
    """The bytes of images that each of that many may keep in memory."""
    return int(RAM_CACHE_SHARE * free_ram() / processes)


def bytes_per_image(network: Network, image_size: float, precision: str) -> float:
    """Of saved activations alone. A step needs somewhat more than those."""
    return float(_saved_values(network) * (image_size / PROBE_SIZE) ** 2 * getattr(torch, precision).itemsize)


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
