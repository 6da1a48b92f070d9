"""Boxes in NumPy. A box is pixel `xyxy` unless its name says otherwise; a size is (width, height)."""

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
    """What was found in one image, best first."""

    boxes: Floats  # (n, 4)
    scores: Floats  # (n,)
    classes: Ints  # (n,)

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def join(cls, parts: "Sequence[Detections]") -> "Detections":
        boxes, scores, classes = zip(*((part.boxes, part.scores, part.classes) for part in parts), strict=True)
        return cls(np.concatenate(boxes), np.concatenate(scores), np.concatenate(classes))

    def __getitem__(self, chosen: Ints | Flags | slice) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


@dataclass(frozen=True)
class Candidates:
    """What a back end finds in one image, before NMS."""

    boxes: Floats  # (n, 4)
    scores: Floats  # (n, classes), from 0 to 1

    @classmethod
    def join(cls, parts: "Sequence[Candidates]") -> "Candidates":
        """Put the candidates of several views of one image together."""
        return cls(np.concatenate([part.boxes for part in parts]), np.concatenate([part.scores for part in parts]))


def from_cxcywh(cxcywh: Floats) -> Floats:
    centre, half = cxcywh[..., :2], cxcywh[..., 2:] / 2
    return np.concatenate((centre - half, centre + half), axis=-1)


def to_cxcywh(boxes: Floats) -> Floats:
    return np.concatenate(((boxes[..., :2] + boxes[..., 2:]) / 2, sizes(boxes)), axis=-1)


def to_xywh(boxes: Floats) -> Floats:
    """COCO's top-left corner and size."""
    return np.concatenate((boxes[..., :2], sizes(boxes)), axis=-1)


def sizes(boxes: Floats) -> Floats:
    """(..., 4) to (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def clip(boxes: Floats, size: Size) -> Floats:
    return np.minimum(np.maximum(boxes, 0), np.array(size * 2, boxes.dtype))


def intersection(first: Floats, second: Floats) -> Floats:
    """What of `first` lies within `second`; a box with no area where they do not meet."""
    return np.minimum(np.maximum(first, second[..., [0, 1, 0, 1]]), second[..., [2, 3, 2, 3]])


def pairwise_iou(first: Floats, second: Floats) -> Floats:
    """(n, 4) and (m, 4) to (n, m)."""
    overlap = areas(intersection(first[:, None], second))
    return np.asarray(overlap / np.maximum(areas(first)[:, None] + areas(second) - overlap, 1e-12))


def whole_pixels(boxes: Floats) -> Ints:
    """Every pixel that the boxes touch."""
    return np.concatenate((np.floor(boxes[..., :2]), np.ceil(boxes[..., 2:])), axis=-1).astype(int)


def transform(boxes: Floats, matrix: Floats) -> Floats:
    """The upright boxes around (n, 4) boxes after a 3 x 3 projective map, or one map each."""
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) @ matrix[..., :2].mT + matrix[..., None, :, 2]
    points = corners[..., :2] / corners[..., 2:]
    return np.concatenate((points.min(axis=1), points.max(axis=1)), axis=1)
