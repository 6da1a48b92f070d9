"""How the boxes of one image overlap. Only overlapping pairs are kept, so a crowded image needs little memory."""

from typing import NamedTuple

import numpy as np

from ioulab.utils.boxes import Floats, Ints, areas, intersection, pairwise_iou

CELLS_AT_ONCE = 1_000_000


class Overlaps(NamedTuple):
    """These are pairs of boxes from two sets, with a row for each pair."""

    first: Ints  # the index in the first set
    second: Ints
    ious: Floats


def overlaps(first: Floats, second: Floats, least_iou: float) -> Overlaps:
    """Return the pairs of (n, 4) and (m, 4) boxes whose IoU is above `least_iou`."""
    step = max(CELLS_AT_ONCE // max(len(second), 1), 1)
    parts = []
    for start in range(0, max(len(first), 1), step):
        ious = pairwise_iou(first[start : start + step], second)
        rows, columns = np.nonzero(ious > least_iou)
        parts.append((start + rows, columns, ious[rows, columns]))
    return Overlaps(*map(np.concatenate, zip(*parts, strict=True)))


def share_within(boxes: Floats, others: Floats) -> Floats:
    """Return the share of each box's area that lies within the other box. The two broadcast."""
    return np.asarray(areas(intersection(boxes, others)) / areas(boxes))


def ramp(values: Floats | float, bounds: tuple[float, float]) -> Floats:
    """Return 0 up to the lower bound, 1 from the upper bound on, and a straight line between them."""
    return np.asarray(np.interp(values, bounds, (0, 1)))
