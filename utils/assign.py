"""Label assignment: which slots are trained on which objects.

These two assigners go by the anchors alone, so they run in NumPy, and a GPU step waits for no read-back.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ioulab.utils.anchors import side_ratio, size_iou
from ioulab.utils.boxes import Flags, Floats, Ints, to_cxcywh, whole_pixels
from ioulab.utils.grid import Grid, send


class Regions(NamedTuple):
    """Parts of a batch's images."""

    images: Ints  # (n,) index in the batch
    boxes: Floats  # (n, 4) xyxy in the input's pixels


NO_REGIONS = Regions(np.zeros(0, int), np.zeros((0, 4), np.float32))


class Targets(NamedTuple):
    """The objects of a batch, and the regions that are neither objects nor background."""

    images: Ints  # (n,) index in the batch, ascending
    classes: Ints  # (n,)
    boxes: Floats  # (n, 4) xyxy in the input's pixels
    ignored: Regions = NO_REGIONS  # crowds, difficult boxes and the like

    @classmethod
    def select(cls, images: Ints, classes: Ints, boxes: Floats, is_object: Flags, is_region: Flags) -> Targets:
        """Pick the objects and the ignored regions out of all of a batch's boxes."""
        boxes = boxes.astype(np.float32)
        regions = NO_REGIONS
        if is_region.any():  # a region with no class is recorded once for each class
            rows = np.unique(np.column_stack((images, boxes))[is_region], axis=0)
            regions = Regions(rows[:, 0].astype(int), rows[:, 1:].astype(np.float32))
        return cls(images[is_object], classes[is_object], boxes[is_object], regions)

    def on_device(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the objects' images, classes and boxes as tensors."""
        return send(self.images, device), send(self.classes, device), send(self.boxes, device)


class Matches(NamedTuple):
    """The positives of a batch, as (positives,) tensors on the predictions' device."""

    objects: Tensor  # index into the targets
    slots: Tensor  # within the object's image
    weights: Tensor | None = None  # if they differ; a match of weight 0 is padding, and no positive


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


def slots_in_regions(regions: Regions, grid: Grid, batch_size: int) -> Flags:
    """Mark the (batch, slots) that an object in one of the regions could be assigned to.

    These are the slots in the cells that a region touches, and in the two by two cells around its centre.
    """
    cxcywh = to_cxcywh(regions.boxes)
    levels = []
    for stride, (columns, rows) in zip(grid.strides, grid.shapes, strict=True):
        centre = cxcywh[:, :2] / stride
        reach = np.maximum(cxcywh[:, 2:] / stride, 1) / 2
        spans = whole_pixels(np.hstack((centre - reach, centre + reach))).clip(0)  # in cells
        cells = np.zeros((batch_size, rows, columns, grid.anchors.shape[1]), bool)
        for image, (left, top, right, bottom) in zip(regions.images.tolist(), spans.tolist(), strict=True):
            cells[image, top:bottom, left:right] = True
        levels.append(cells.reshape(batch_size, -1))
    return np.concatenate(levels, axis=1)


def _cell(centre: Floats, shape: Ints) -> Ints:
    return np.asarray(np.clip(centre.astype(int), 0, shape - 1))


def _matches(objects: Ints, slots: Ints, grid: Grid) -> Matches:
    return Matches(send(objects, grid.device), send(slots, grid.device))
