"""A network on several ranks."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ioulab.models.backbone import Timm
from ioulab.models.network import Network


def distributed(forward: nn.Module, network: Network, device: torch.device) -> nn.Module:
    """`forward` is the network, compiled or not. Every rank then starts from the first one's weights."""
    # Our own blocks use all their weights at every step; of other people's that has to be found out each time.
    has_strangers = bool(network.plugin_blocks()) or any(isinstance(row, Timm) for row in network.rows)
    return DistributedDataParallel(
        forward,
        [device] if device.type == "cuda" else None,
        find_unused_parameters=has_strangers,
        bucket_cap_mb=4,  # the whole of a small network would fit the usual one, and wait for the last gradient
    )


def synchronise_norms(network: Network) -> None:
    for number, row in enumerate(network.rows):
        if isinstance(row, Timm):  # its norms may hold an activation, which torch's conversion would drop
            from timm.layers.norm_act import convert_sync_batchnorm

            row.body = convert_sync_batchnorm(row.body)
        else:
            network.rows[number] = nn.SyncBatchNorm.convert_sync_batchnorm(row)
