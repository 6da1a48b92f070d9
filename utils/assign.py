"""Label assignment: which slots are trained on which objects.

These two assigners go by the anchors alone, so they run in NumPy, and a GPU step waits for no read-back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ioulab.utils.anchors import side_ratio, size_iou
from ioulab.utils.boxes import Floats, Ints, to_cxcywh
from ioulab.utils.grid import Grid, send


class Targets(NamedTuple):
    """The objects of a batch."""

    images: Ints  # (n,) index in the batch, ascending
    classes: Ints  # (n,)
    boxes: Floats  # (n, 4) xyxy in the input's pixels

    @classmethod
    def stack(cls, classes: Sequence[Ints], boxes: Sequence[Floats]) -> Targets:
        """Join one array of classes and one of boxes per image."""
        images = np.repeat(np.arange(len(boxes)), [len(image_boxes) for image_boxes in boxes])
        return cls(images, np.concatenate(classes), np.concatenate(boxes).astype(np.float32))


class Matches(NamedTuple):
    """The positives of a batch, as (positives,) int64 tensors on the predictions' device."""

    objects: Tensor  # index into the targets
    slots: Tensor  # within the object's image


def assign_best_anchor(targets: Targets, grid: Grid) -> Matches:
    """Give each object the best-shaped anchor of all levels, in its centre's cell, as YOLOv3 does."""
    cxcywh = to_cxcywh(targets.boxes)
    objects = np.flatnonzero((cxcywh[:, 2:] > 0).all(axis=1))  # a box with no size has no log-size to learn
    best = size_iou(cxcywh[objects, 2:], grid.anchors.reshape(-1, 2)).argmax(axis=1)
    levels, anchors = np.divmod(best, grid.anchors.shape[1])
    cells = _cell(cxcywh[objects, :2] / grid.strides[levels, None], grid.shapes[levels])
    slots = grid.slot(levels, cells, anchors)
    # Of two objects in one slot, the later one keeps it.
    flat_slots = targets.images[objects] * len(grid) + slots
    _, from_end = np.unique(flat_slots[::-1], return_index=True)
    kept = len(objects) - 1 - from_end
    return _matches(objects[kept], slots[kept], grid)


def assign_by_ratio(targets: Targets, grid: Grid, anchor_t: float) -> Matches:
    """Give each object every anchor that fits, in its centre's cell and the two nearer neighbours, as YOLOv5 does."""
    cxcywh = to_cxcywh(targets.boxes)
    objects, fitting = np.nonzero(side_ratio(cxcywh[:, 2:], grid.anchors.reshape(-1, 2)) < anchor_t)
    levels, anchors = np.divmod(fitting, grid.anchors.shape[1])
    centre = cxcywh[objects, :2] / grid.strides[levels, None]
    shape = grid.shapes[levels]
    cell = _cell(centre, shape)

    step = np.sign(centre - cell - 0.5).astype(int)  # towards the nearer neighbour along each axis
    has_neighbour = (step != 0) & (cell + step >= 0) & (cell + step < shape)
    along_x = np.flatnonzero(has_neighbour[:, 0])
    along_y = np.flatnonzero(has_neighbour[:, 1])
    origin = np.concatenate((np.arange(len(cell)), along_x, along_y))
    cells = np.concatenate((cell, (cell + step * (1, 0))[along_x], (cell + step * (0, 1))[along_y]))
    return _matches(objects[origin], grid.slot(levels[origin], cells, anchors[origin]), grid)


def _cell(centre: Floats, shape: Ints) -> Ints:
    return np.asarray(np.clip(centre.astype(int), 0, shape - 1))


def _matches(objects: Ints, slots: Ints, grid: Grid) -> Matches:
    return Matches(send(objects, grid.device), send(slots, grid.device))
