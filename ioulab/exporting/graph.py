"""A network with its decode inside, with YOLOv5's input and output."""

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.models.network import Network
from ioulab.utils.boxes import Ints, Size
from ioulab.utils.decode import decode, probabilities
from ioulab.utils.grid import grid_of


class Deployed(nn.Module):
    """Takes (batch, 3, height, width) RGB in 0..1, and gives the rows and then each level's logits.

    The rows are (batch, slots, 5 + classes): cx, cy, w, h and probabilities.
    No tensor is made with `device=` here, because a trace would keep that device for good.
    """

    def __init__(self, network: Network, fixed_size: Size | None, half: bool) -> None:
        super().__init__()
        self.network = network.fused().to(torch.half if half else torch.float32)
        self.network.to(memory_format=torch.contiguous_format)
        layout = network.head.layout
        self.decoders = nn.ModuleList(
            _LevelDecoder(network, stride, anchors, fixed_size)
            for stride, anchors in zip(layout.strides, layout.anchors, strict=True)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.network.features(images)
        logits = [conv(level) for conv, level in zip(self.network.head.levels, features, strict=True)]
        rows = torch.cat([decoder(level.float()) for decoder, level in zip(self.decoders, logits, strict=True)], 1)
        if images.dtype is not torch.float32:
            # A v3 background slot's size can overflow.
            rows = rows.clamp(max=torch.finfo(images.dtype).max).to(images.dtype)
        return rows, *logits


class _LevelDecoder(nn.Module):
    """Turns one level's logits into its rows."""

    anchors: Tensor
    fixed_cells: Tensor | None

    def __init__(
        self, network: Network, stride: int, anchors: tuple[tuple[float, float], ...], fixed_size: Size | None
    ) -> None:
        super().__init__()
        self.classes = network.head.classes
        self.decode = network.head.layout.decode
        self.stride = stride
        self.anchor_count = len(anchors)
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32).view(1, -1, 1, 1, 2))
        # Plain numbers leave no shape arithmetic in a graph of fixed size, which older readers could not follow.
        self.grid_size = (fixed_size[0] // stride, fixed_size[1] // stride) if fixed_size else None
        self.register_buffer("fixed_cells", _cells(self.anchors, *self.grid_size) if self.grid_size else None)

    def forward(self, logits: Tensor) -> Tensor:
        width, height = self.grid_size or (logits.size(3), logits.size(2))
        cells = _cells(logits, width, height) if self.fixed_cells is None else self.fixed_cells
        raw = logits.reshape(-1, self.anchor_count, 5 + self.classes, height, width).permute(0, 1, 3, 4, 2)
        xy, wh, scores = raw.split((2, 2, 1 + self.classes), dim=4)
        centre, size = decode(self.decode, xy, wh, cells, self.stride, self.anchors, torch)
        rows = torch.cat((centre, size, probabilities(scores, self.classes, torch)), 4)
        return rows.reshape(-1, self.anchor_count * height * width, 5 + self.classes)


def _cells(like: Tensor, width: int, height: int) -> Tensor:
    """Gives the (1, 1, height, width, 2) columns and rows, on the device of `like`."""
    columns = like.new_ones((width,)).cumsum(0) - 1
    rows = like.new_ones((height,)).cumsum(0) - 1
    return torch.stack((columns.expand(height, width), rows[:, None].expand(height, width)), 2)[None, None]


def yolov5_order(network: Network, size: Size) -> Ints:
    """Our slots' numbers in the order of an export's rows: by level, then anchor, row and column."""
    grid = grid_of(network.head.layout, size, torch.device("cpu"))
    levels = np.split(np.arange(len(grid)), grid.first_slot[1:])
    return np.concatenate([slots.reshape(-1, grid.anchors.shape[1]).T.ravel() for slots in levels])
