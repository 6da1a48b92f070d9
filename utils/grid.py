"""Where a network's outputs sit in the image, and how they decode to boxes.

A slot is one anchor in one cell. Slots are numbered by level, then row, column and anchor.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ioulab.utils.boxes import Ints, Size
from ioulab.utils.decode import Layout, decode


class Grid:
    """The slots of one input size."""

    def __init__(self, layout: Layout, size: Size, device: torch.device) -> None:
        self.size, self.decode_name = size, layout.decode
        self.strides = np.array(layout.strides)
        self.anchors = np.array(layout.anchors)  # (levels, anchors, 2)
        self.shapes = np.array(size) // self.strides[:, None]  # (levels, 2): columns and rows
        self.level_slots = self.shapes.prod(axis=1) * self.anchors.shape[1]
        self.first_slot = self.level_slots.cumsum() - self.level_slots
        table = np.concatenate([self._level_table(level) for level in range(len(self.strides))])
        self.table = torch.tensor(table, dtype=torch.float32, device=device)  # (slots, 5): cell, stride, anchor

    def __len__(self) -> int:
        return len(self.table)

    def _level_table(self, level: int) -> np.ndarray:
        columns, rows = self.shapes[level]
        row, column, anchor = np.indices((rows, columns, self.anchors.shape[1])).reshape(3, -1)
        return np.column_stack((column, row, np.full(len(row), self.strides[level]), self.anchors[level, anchor]))

    def slot(self, level: Ints, cell: Ints, anchor: Ints) -> Ints:
        """Slot numbers for (n,) levels, (n, 2) cells as column and row, and (n,) anchors of those levels."""
        place = cell[:, 1] * self.shapes[level, 0] + cell[:, 0]
        return np.asarray(self.first_slot[level] + place * self.anchors.shape[1] + anchor)

    def geometry(self, slots: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Cell (n, 2), stride (n, 1) and anchor (n, 2) of the given slots, or of all."""
        table = self.table if slots is None else self.table[slots]
        return table[:, :2], table[:, 2:3], table[:, 3:]

    def decode(self, raw: Tensor, slots: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Pixel centres and sizes, (..., n, 2) each, from the (..., n, 4 or more) logits of those slots."""
        return decode(self.decode_name, raw[..., :2], raw[..., 2:4], *self.geometry(slots), torch)

    def boxes(self, raw: Tensor, slots: Tensor | None = None) -> Tensor:
        """As `decode`, giving (..., n, 4) pixel xyxy."""
        centre, size = self.decode(raw, slots)
        half = size / 2
        return torch.cat((centre - half, centre + half), dim=-1)


@lru_cache(maxsize=64)
def grid_of(layout: Layout, size: Size, device: torch.device) -> Grid:
    with torch.inference_mode(False):  # validation may be first to ask for a grid that training then uses
        return Grid(layout, size, device)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """A plain copy to a CUDA device would wait there for all the work that is queued."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
