"""The module that is exported: a network with its head's decode inside."""

import torch
from torch import Tensor, nn

from ioulab.models.network import Network
from ioulab.utils.boxes import Size


class ExportedNetwork(nn.Module):
    """Takes (batch, 3, height, width) RGB in 0..1, and gives the export's output and then each level's logits."""

    def __init__(self, network: Network, fixed_size: Size | None, half: bool, nms_free: bool = False) -> None:
        super().__init__()
        self.network = network.fused(nms_free).to(torch.half if half else torch.float32)
        self.network.to(memory_format=torch.contiguous_format)
        self.head = self.network.head.for_export(fixed_size)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        output, *logits = self.head(self.network.features(images))
        if images.dtype is not torch.float32:
            # A v3 background slot's size can overflow.
            output = output.clamp(max=torch.finfo(images.dtype).max).to(images.dtype)
        return output, *logits
