"""A network with its decode inside, with YOLOv5's input and output."""

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.models.network import Network
from ioulab.utils.boxes import Ints, Size
from ioulab.utils.decode import decode, probabilities
from ioulab.utils.grid import grid_of


class Deployed(nn.Module):
    """(batch, 3, height, width) RGB in 0..1, to (batch, slots, 5 + classes): cx, cy, w, h and probabilities."""

    def __init__(self, network: Network, fixed_size: Size | None, half: bool) -> None:
        super().__init__()
        self.network = network.fused().to(torch.half if half else torch.float32)
        self.network.to(memory_format=torch.contiguous_format)
        self.fixed_size = fixed_size

    def forward(self, images: Tensor) -> Tensor:
        head = self.network.head
        levels = zip(head.levels, self.network.features(images), head.layout.strides, head.layout.anchors, strict=True)
        rows = torch.cat(
            [self._rows(conv(features).float(), stride, anchors) for conv, features, stride, anchors in levels], 1
        )
        if images.dtype is torch.float32:
            return rows
        # A v3 background slot's size can overflow.
        return rows.clamp(max=torch.finfo(images.dtype).max).to(images.dtype)

    def _rows(self, logits: Tensor, stride: int, anchors: tuple[tuple[float, float], ...]) -> Tensor:
        head = self.network.head
        # Plain numbers leave no shape arithmetic in a graph of fixed size, which older readers could not follow.
        width, height = (
            (side // stride for side in self.fixed_size) if self.fixed_size else (logits.size(3), logits.size(2))
        )
        raw = logits.reshape(-1, len(anchors), 5 + head.classes, height, width).permute(0, 1, 3, 4, 2)
        xy, wh, scores = raw.split((2, 2, 1 + head.classes), dim=4)
        anchor = torch.tensor(anchors, device=raw.device).view(1, -1, 1, 1, 2)
        centre, size = decode(head.layout.decode, xy, wh, self._cells(width, height, raw.device), stride, anchor, torch)
        scores = probabilities(scores, head.classes, torch)
        return torch.cat((centre, size, scores), 4).reshape(-1, len(anchors) * height * width, 5 + head.classes)

    def _cells(self, width: int, height: int, device: torch.device) -> Tensor:
        """(1, 1, height, width, 2) columns and rows."""
        if self.fixed_size:
            return torch.tensor(
                np.indices((height, width), np.float32)[::-1].transpose(1, 2, 0)[None, None].copy(), device=device
            )
        columns, rows = (torch.arange(count, device=device).float() for count in (width, height))
        return torch.stack((columns.expand(height, width), rows[:, None].expand(height, width)), 2)[None, None]


def yolov5_order(network: Network, size: Size) -> Ints:
    """Our slots' numbers in the order of an export's rows: by level, then anchor, row and column."""
    grid = grid_of(network.head.layout, size, torch.device("cpu"))
    levels = np.split(np.arange(len(grid)), grid.first_slot[1:])
    return np.concatenate([slots.reshape(-1, grid.anchors.shape[1]).T.ravel() for slots in levels])
