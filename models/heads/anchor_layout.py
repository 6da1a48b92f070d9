"""The anchor head's columns and its decode, for torch and NumPy alike. An export runs without importing torch.

Each slot has four box values, objectness, and then a value per class.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ioulab.models.heads.export_layout import (
    NOT_PIXELS,
    CuttableLayout,
    ForeignLayout,
    Shape,
    are_pixels,
    fault_in_probabilities,
    largest_row_gap,
)
from ioulab.utils.boxes import Candidates, Floats, Size, from_cxcywh

Array = TypeVar("Array")
BOX = slice(0, 4)
CENTRE = slice(0, 2)
SIZE = slice(2, 4)
OBJECTNESS = 4
FIRST_CLASS = 5
LOG_SIZE_CAP = 10  # logits reach 25, whose boxes' areas overflow
LOGIT_ROUNDING = 1e-3  # the threshold is applied again, exactly, to the probabilities
YOLOV5_ANCHORS = 3  # per cell
YOLOV5_STRIDES = (4, 8, 16, 32, 64, 128)  # a model uses two or more neighbouring ones
RAW_LEVEL_AXES = 5  # (batch, anchors, height, width, columns)
NUMPY = SimpleNamespace(
    sigmoid=lambda logits: np.exp(-np.logaddexp(0, -logits)),
    exp=np.exp,
    clip=np.clip,
    square=np.square,
    concat=np.concat,
    ones_like=np.ones_like,
)


def columns_for(classes: int) -> int:
    """Return the number of values per slot."""
    return FIRST_CLASS + classes


def decode(
    name: str, xy: Array, wh: Array, cell: Array, stride: Array | int, anchor: Array, maths: Any
) -> tuple[Array, Array]:
    """Turn logits into pixel centres and sizes. `cell` is the column and row, and `maths` is torch or NUMPY."""
    if name == "v3":
        centre = (maths.sigmoid(xy) + cell) * stride
        size = anchor * maths.exp(maths.clip(wh, None, LOG_SIZE_CAP))
    else:
        centre = (2 * maths.sigmoid(xy) - 0.5 + cell) * stride
        size = anchor * maths.square(2 * maths.sigmoid(wh))
    return centre, size


def probabilities(logits: Any, classes: int, maths: Any) -> Any:
    """Turn the (..., 1 + classes) logits of objectness and the classes into probabilities."""
    scores = maths.sigmoid(logits)
    if classes > 1:
        return scores
    objectness = scores[..., :1]
    return maths.concat((objectness, maths.ones_like(objectness)), -1)  # a lone class is never trained, and is certain


class AnchorLayout(CuttableLayout, ForeignLayout):
    """YOLOv5's layout: a row per slot, of cx, cy, w and h in pixels, objectness and the class probabilities."""

    SLOT_SCORE = "objectness"

    @property
    def shape(self) -> Shape:
        return None, columns_for(self.classes)

    def candidates(self, output: Floats, confidence: float) -> Candidates:
        rows = output[output[:, OBJECTNESS] > confidence].astype(np.float32, copy=False)
        scores = rows[:, OBJECTNESS:FIRST_CLASS]
        if self.classes > 1:  # YOLOv5's own exports give a lone class a value that was never trained
            scores = scores * rows[:, FIRST_CLASS:]
        return Candidates(from_cxcywh(rows[:, BOX]), scores)

    def largest_gap(self, outputs: Floats, expected: Floats) -> float:
        return largest_row_gap(outputs, expected)

    def slot_scores(self, outputs: Floats) -> Floats:
        return outputs[..., OBJECTNESS]

    def decode_logits(self, levels: Sequence[Floats], confidence: float) -> Floats:
        assert self.spec is not None
        least_logit = -math.inf
        if 0 < confidence < 1:
            least_logit = math.log(confidence / (1 - confidence)) - LOGIT_ROUNDING
        parts = []
        for logits, stride, anchors in zip(levels, self.spec.strides, self.spec.anchors, strict=True):
            slots = logits.reshape(*logits.shape[:2], len(anchors), -1)
            anchor, row, column = np.nonzero(slots[..., OBJECTNESS].transpose(2, 0, 1) > least_logit)
            chosen = slots[row, column, anchor]
            cells = np.stack((column, row), axis=1, dtype=np.float32)
            anchor_sizes = np.array(anchors, np.float32)[anchor]
            centre, size = decode(
                self.spec.decode, chosen[:, CENTRE], chosen[:, SIZE], cells, stride, anchor_sizes, NUMPY
            )
            scores = probabilities(chosen[:, OBJECTNESS:], self.classes, NUMPY)
            parts.append(np.concatenate((centre, size, scores), axis=1))
        return np.concatenate(parts)

    @classmethod
    def classes_in(cls, shape: Shape) -> int | None:
        """Return the number of classes that the shape of one image's output implies, if it implies any."""
        columns = shape[-1] if shape else None
        return columns - FIRST_CLASS if columns and columns > FIRST_CLASS else None

    def fault_in_further_outputs(self, axis_counts: Sequence[int]) -> str | None:
        # YOLOv5's older exports also give each level's raw logits.
        return super().fault_in_further_outputs([count for count in axis_counts if count != RAW_LEVEL_AXES])

    def fault_in_trial(self, output: Floats, input_size: Size, has_names: bool) -> str | None:
        # Class names confirm the columns, so a model that has them may have any number of anchors.
        if not has_names and len(output) not in _yolov5_slot_counts(input_size):
            return f"it names no classes, and its {len(output)} rows fit none of YOLOv5's grids"
        fault = fault_in_probabilities(output[:, OBJECTNESS:])
        if fault:
            return fault
        if not are_pixels(output[:, CENTRE]) or output[:, SIZE].min() < 0:
            return NOT_PIXELS
        return None

    def fault_in_scores(self, output: Floats, confidence: float) -> str | None:
        return fault_in_probabilities(output[output[:, OBJECTNESS] > confidence, OBJECTNESS:])


def _yolov5_slot_counts(input_size: Size) -> set[int]:
    """Return every number of slots that a YOLOv5 model can have at that input size."""
    width, height = input_size
    cells = [math.ceil(width / stride) * math.ceil(height / stride) for stride in YOLOV5_STRIDES]
    return {YOLOV5_ANCHORS * sum(cells[first : last + 1]) for first, last in combinations(range(len(cells)), 2)}
