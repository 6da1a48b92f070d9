"""Counting the operations of a network."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from ioulab.models.network import Network


def gflops(network: Network, image_size: int) -> float:
    """Return the billions of operations that inference takes on one square image, to three digits.

    Convolutions and matrix products count, and a multiply-add counts as two, as in YOLOv5 and Ultralytics.
    """
    device = "cpu" if network.plugin_blocks() else "meta"  # meta computes nothing, but a plugin may need values
    fused = network.fused().to(device)
    with torch.random.fork_rng(devices=[]), FlopCounterMode(display=False) as counter:
        fused(torch.zeros(1, 3, image_size, image_size, device=device))
    return float(f"{counter.get_total_flops() / 1e9:.3g}")
