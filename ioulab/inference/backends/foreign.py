"""Whether an export that IoULab did not write has YOLOv5's form. Other projects' files often have its shapes alone."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector, numbered_names
from ioulab.utils.boxes import Floats

YOLOV5_ANCHORS = 3  # per cell
YOLOV5_STRIDES = (4, 8, 16, 32, 64, 128)  # a model uses two or more in a row
LEVEL_AXES = 5  # (batch, anchors, height, width, 5 + classes)
PROBABILITY_SLACK = 0.02  # for the rounding of a quantised model
LARGEST_FRACTION = 2  # centres that all lie below this are not in pixels


def check_further_outputs(path: Path, axes: Iterable[int]) -> None:
    """Takes the number of axes of each output after the first. YOLOv5's older exports give their raw levels there."""
    if any(count != LEVEL_AXES for count in axes):
        raise not_a_detector(path, "it has further outputs, such as masks")


def check_trial(path: Path, meta: ExportMeta, rows: Floats) -> None:
    """Takes the file's output for one image of the card's frame."""
    if rows.shape[1:] != (5 + len(meta.names),):
        raise not_a_detector(path, f"its output for one image has the shape {rows.shape}")
    # Class names vouch for the columns, and so for a model with any number of anchors.
    is_nameless = meta.names == numbered_names(len(meta.names))
    if is_nameless and len(rows) not in _yolov5_row_counts(meta.frame):
        raise not_a_detector(path, f"it names no classes, and its {len(rows)} rows fit none of YOLOv5's grids")
    check_probabilities(path, rows)
    if not len(rows) or rows[:, :2].max() < LARGEST_FRACTION or rows[:, 2:4].min() < 0:
        raise not_a_detector(path, "its first four columns are not boxes in pixels")


def check_probabilities(path: Path, rows: Floats) -> None:
    scores = rows[:, 4:]
    outside = scores[~((scores >= -PROBABILITY_SLACK) & (scores <= 1 + PROBABILITY_SLACK))]
    if len(outside):
        raise not_a_detector(path, f"it gives {outside[0]:.3g} where a probability from 0 to 1 belongs")


def _yolov5_row_counts(frame: Sequence[int]) -> set[int]:
    cells = [math.ceil(frame[0] / stride) * math.ceil(frame[1] / stride) for stride in YOLOV5_STRIDES]
    return {YOLOV5_ANCHORS * sum(cells[first : last + 1]) for first, last in combinations(range(len(cells)), 2)}
