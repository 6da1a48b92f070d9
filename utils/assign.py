"""Which slots answer for which objects.

Assignment never looks at the predictions, so it runs in NumPy and a GPU step waits for no read-back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ioulab.utils.anchors import shape_iou, side_ratio
from ioulab.utils.boxes import Floats, Ints, to_cxcywh

if TYPE_CHECKING:
    from ioulab.utils.grid import Grid


class Targets(NamedTuple):
    """The objects of a batch."""

    images: Ints  # (n,) place in the batch, ascending
    classes: Ints  # (n,)
    boxes: Floats  # (n, 4) xyxy in the input's pixels

    @classmethod
    def stack(cls, classes: Sequence[Ints], boxes: Sequence[Floats]) -> Targets:
        """From one array of each per image."""
        images = np.repeat(np.arange(len(boxes)), [len(of_image) for of_image in boxes])
        return cls(images, np.concatenate(classes), np.concatenate(boxes).astype(np.float32))


class Matches(NamedTuple):
    """One entry per positive."""

    objects: Ints  # index into the targets
    levels: Ints
    slots: Ints


def assign_best_anchor(targets: Targets, grid: Grid) -> Matches:
    """YOLOv3: the best-shaped anchor of all levels, in the centre's cell. The later of two objects keeps a slot."""
    cxcywh = to_cxcywh(targets.boxes)
    objects = np.flatnonzero((cxcywh[:, 2:] > 0).all(axis=1))  # a box with no size has no log-size to learn
    best = shape_iou(cxcywh[objects, 2:], grid.anchors.reshape(-1, 2)).argmax(axis=1)
    levels, anchors = np.divmod(best, grid.anchors.shape[1])
    slots = grid.slot(levels, _cell(cxcywh[objects, :2] / grid.strides[levels, None], grid.shapes[levels]), anchors)
    _, from_end = np.unique((targets.images[objects] * len(grid) + slots)[::-1], return_index=True)
    kept = len(objects) - 1 - from_end
    return Matches(objects[kept], levels[kept], slots[kept])


def assign_by_ratio(targets: Targets, grid: Grid, anchor_t: float) -> Matches:
    """YOLOv5: every anchor that fits, in the centre's cell and in its nearer neighbour along each axis."""
    cxcywh = to_cxcywh(targets.boxes)
    objects, fitting = np.nonzero(side_ratio(cxcywh[:, 2:], grid.anchors.reshape(-1, 2)) < anchor_t)
    levels, anchors = np.divmod(fitting, grid.anchors.shape[1])
    centre, shape = cxcywh[objects, :2] / grid.strides[levels, None], grid.shapes[levels]
    cell = _cell(centre, shape)
    step = np.sign(centre - cell - 0.5).astype(int)
    has_neighbour = (step != 0) & (cell + step >= 0) & (cell + step < shape)
    sideways, upright = np.flatnonzero(has_neighbour[:, 0]), np.flatnonzero(has_neighbour[:, 1])
    origin = np.concatenate((np.arange(len(cell)), sideways, upright))
    cells = np.concatenate((cell, (cell + step * (1, 0))[sideways], (cell + step * (0, 1))[upright]))
    return Matches(objects[origin], levels[origin], grid.slot(levels[origin], cells, anchors[origin]))


def _cell(centre: Floats, shape: Ints) -> Ints:
    return np.asarray(np.clip(centre.astype(int), 0, shape - 1))
