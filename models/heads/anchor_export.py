"""The anchor head with its decode inside, giving YOLOv5's output.

No tensor is made with `device=` here, because a trace would keep that device for good.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ioulab.models.heads.anchor_layout import columns_for, decode, probabilities
from ioulab.utils.boxes import Size
from ioulab.utils.head_spec import HeadSpec


class ExportedAnchorHead(nn.Module):
    """Gives (batch, slots, 5 + classes) rows of cx, cy, w, h and probabilities, and then each level's logits."""

    def __init__(self, levels: nn.ModuleList, classes: int, spec: HeadSpec, fixed_size: Size | None) -> None:
        super().__init__()
        self.levels = levels
        self.decoders = nn.ModuleList(_LevelDecoder(classes, spec, level, fixed_size) for level in range(len(levels)))

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        logits = [conv(level) for conv, level in zip(self.levels, features, strict=True)]
        rows = torch.cat([decoder(level.float()) for decoder, level in zip(self.decoders, logits, strict=True)], 1)
        return rows, *logits


class _LevelDecoder(nn.Module):
    """Turns one level's logits into its rows."""

    anchors: Tensor
    fixed_cells: Tensor | None

    def __init__(self, classes: int, spec: HeadSpec, level: int, fixed_size: Size | None) -> None:
        super().__init__()
        self.classes = classes
        self.columns = columns_for(classes)
        self.decode = spec.decode
        self.stride = spec.strides[level]
        self.anchor_count = len(spec.anchors[level])
        self.register_buffer("anchors", torch.tensor(spec.anchors[level], dtype=torch.float32).view(1, -1, 1, 1, 2))
        # Plain numbers leave no shape arithmetic in a graph of fixed size, which older readers could not follow.
        self.grid_size = (fixed_size[0] // self.stride, fixed_size[1] // self.stride) if fixed_size else None
        self.register_buffer("fixed_cells", cells_of(self.anchors, *self.grid_size) if self.grid_size else None)

    def forward(self, logits: Tensor) -> Tensor:
        width, height = self.grid_size or (logits.size(3), logits.size(2))
        cells = cells_of(logits, width, height) if self.fixed_cells is None else self.fixed_cells
        raw = logits.reshape(-1, self.anchor_count, self.columns, height, width).permute(0, 1, 3, 4, 2)
        xy, wh, scores = raw.split((2, 2, 1 + self.classes), dim=4)
        centre, size = decode(self.decode, xy, wh, cells, self.stride, self.anchors, torch)
        rows = torch.cat((centre, size, probabilities(scores, self.classes, torch)), 4)
        return rows.reshape(-1, self.anchor_count * height * width, self.columns)


def cells_of(like: Tensor, width: int, height: int) -> Tensor:
    """Return the (1, 1, height, width, 2) columns and rows, on the device of `like`."""
    columns = like.new_ones((width,)).cumsum(0) - 1
    rows = like.new_ones((height,)).cumsum(0) - 1
    return torch.stack((columns.expand(height, width), rows[:, None].expand(height, width)), 2)[None, None]
