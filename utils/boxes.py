"""Boxes in NumPy. A box is pixel `xyxy` unless its name says otherwise; a size is (width, height).

`iou.py` has IoU again in torch, for the losses' gradients. This module serves exports, which run without torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Size = tuple[int, int]


@dataclass(frozen=True)
class Detections:
    """The objects that were found in one image, best first."""

    boxes: Floats  # (n, 4)
    scores: Floats  # (n,)
    classes: Ints  # (n,)

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def join(cls, parts: "Sequence[Detections]") -> "Detections":
        """Put several sets of detections end to end. The result is not sorted by score."""
        boxes = np.concatenate([part.boxes for part in parts])
        scores = np.concatenate([part.scores for part in parts])
        classes = np.concatenate([part.classes for part in parts])
        return cls(boxes, scores, classes)

    def __getitem__(self, chosen: Ints | Flags | slice) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


@dataclass(frozen=True)
class Candidates:
    """The boxes that a back end finds in one image, before NMS."""

    boxes: Floats  # (n, 4)
    scores: Floats  # (n, classes), from 0 to 1

    @classmethod
    def join(cls, parts: "Sequence[Candidates]") -> "Candidates":
        """Put the candidates of several views of one image together."""
        return cls(np.concatenate([part.boxes for part in parts]), np.concatenate([part.scores for part in parts]))


def from_cxcywh(cxcywh: Floats) -> Floats:
    """Turn (..., 4) centres and sizes into xyxy boxes."""
    centre = cxcywh[..., :2]
    half = cxcywh[..., 2:] / 2
    return np.concatenate((centre - half, centre + half), axis=-1)


def to_cxcywh(boxes: Floats) -> Floats:
    """Turn (..., 4) boxes into centres and sizes."""
    return np.concatenate(((boxes[..., :2] + boxes[..., 2:]) / 2, sizes(boxes)), axis=-1)


def to_xywh(boxes: Floats) -> Floats:
    """Turn (..., 4) boxes into COCO's top-left corners and sizes."""
    return np.concatenate((boxes[..., :2], sizes(boxes)), axis=-1)


def sizes(boxes: Floats) -> Floats:
    """Return the (..., 2) widths and heights of (..., 4) boxes."""
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Floats) -> Floats:
    """Return the area of each of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def clip(boxes: Floats, size: Size) -> Floats:
    """Cut the boxes to an image of that size."""
    return np.minimum(np.maximum(boxes, 0), np.array(size * 2, boxes.dtype))


def intersection(first: Floats, second: Floats) -> Floats:
    """Return the part of `first` that lies within `second`. It has no area where they do not meet."""
    return np.minimum(np.maximum(first, second[..., [0, 1, 0, 1]]), second[..., [2, 3, 2, 3]])


def pairwise_iou(first: Floats, second: Floats) -> Floats:
    """Return the (n, m) IoU of (n, 4) and (m, 4) boxes."""
    overlap = areas(intersection(first[:, None], second))
    return np.asarray(overlap / np.maximum(areas(first)[:, None] + areas(second) - overlap, 1e-12))


def whole_pixels(boxes: Floats) -> Ints:
    """Grow the boxes to whole pixels, so that they cover every pixel that they touch."""
    return np.concatenate((np.floor(boxes[..., :2]), np.ceil(boxes[..., 2:])), axis=-1).astype(int)


def transform(boxes: Floats, matrix: Floats) -> Floats:
    """Return the upright boxes around (n, 4) boxes after one 3 x 3 projective map, or after one map each."""
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    homogeneous = corners @ matrix[..., :2].mT + matrix[..., None, :, 2]
    points = homogeneous[..., :2] / homogeneous[..., 2:]
    return np.concatenate((points.min(axis=1), points.max(axis=1)), axis=1)
