"""Where a head's predictions sit in the image.

A slot is one prediction: one anchor in one cell of one level. Slots are numbered by level, row, column and anchor.
A head with no anchors has one slot in each cell, and the cell itself stands in for the anchor.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ioulab.utils.boxes import Ints, Size
from ioulab.utils.head_spec import HeadSpec


class Grid:
    """The slots of one head at one input size, with a table of each slot's cell, stride and anchor on the device."""

    def __init__(self, spec: HeadSpec, size: Size, device: torch.device) -> None:
        self.size = size
        self.device = device
        self.strides = np.array(spec.strides)
        cell_sizes = [[(stride, stride)] for stride in spec.strides]
        self.anchors = np.array(spec.anchors or cell_sizes)  # (levels, anchors, 2)
        self.shapes = np.array(size) // self.strides[:, None]  # (levels, 2): columns and rows
        self.level_slots = self.shapes.prod(axis=1) * self.anchors.shape[1]
        self.first_slot = self.level_slots.cumsum() - self.level_slots
        levels = range(len(self.strides))
        table = np.concatenate([self._level_table(level) for level in levels])
        self.table = torch.tensor(table, dtype=torch.float32, device=device)  # (slots, 5): cell, stride, anchor
        one_hot = np.eye(len(levels)).repeat(self.level_slots, axis=0)
        self.level_one_hot = torch.tensor(one_hot, dtype=torch.float32, device=device)  # (slots, levels)

    def __len__(self) -> int:
        return len(self.table)

    def _level_table(self, level: int) -> np.ndarray:
        columns, rows = self.shapes[level]
        row, column, anchor = np.indices((rows, columns, self.anchors.shape[1])).reshape(3, -1)
        return np.column_stack((column, row, np.full(len(row), self.strides[level]), self.anchors[level, anchor]))

    def slot(self, level: Ints, cell: Ints, anchor: Ints) -> Ints:
        """Return the slots of (n,) levels, (n, 2) cells as column and row, and (n,) anchors of those levels."""
        cell_index = cell[:, 1] * self.shapes[level, 0] + cell[:, 0]
        return np.asarray(self.first_slot[level] + cell_index * self.anchors.shape[1] + anchor)

    def levels_of(self, slots: Ints) -> Ints:
        """Return the level of each slot."""
        return np.searchsorted(self.first_slot, slots, side="right") - 1

    def geometry(self, slots: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cell (n, 2), stride (n, 1) and pixel anchor (n, 2) of the given slots, or of all."""
        table = self.table if slots is None else self.table.index_select(0, slots)
        return table[:, :2], table[:, 2:3], table[:, 3:]


@lru_cache(maxsize=64)
def grid_of(spec: HeadSpec, size: Size, device: torch.device) -> Grid:
    """Return the grid of that head and input size, which is built once."""
    with torch.inference_mode(False):  # validation may be first to ask for a grid that training then uses
        return Grid(spec, size, device)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued on a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
