"""From a network's candidates to final detections."""

from dataclasses import dataclass

import cv2
import numpy as np

from ioulab.utils.boxes import Detections, Floats, Ints, from_cxcywh, to_xywh

CANDIDATE_LIMIT = 30_000  # per image, best first


@dataclass(frozen=True)
class Selection:
    confidence: float
    iou: float
    max_detections: int
    every_class: bool = False  # validation keeps each class over the threshold for a box; detection keeps the best
    agnostic: bool = False  # boxes suppress each other across classes
    classes: tuple[int, ...] | None = None


def select(candidates: Floats, selection: Selection) -> Detections:
    """`candidates` is (n, 5 + classes): cx, cy, w, h in pixels, objectness and class probabilities."""
    scores = candidates[:, 4:5] * candidates[:, 5:]
    if selection.every_class:
        rows, classes = np.nonzero(scores > selection.confidence)
    else:
        rows = np.flatnonzero(scores.max(axis=1) > selection.confidence)
        classes = scores[rows].argmax(axis=1)
    if selection.classes is not None:
        wanted = np.isin(classes, selection.classes)
        rows, classes = rows[wanted], classes[wanted]
    best_first = np.argsort(-scores[rows, classes], kind="stable")[:CANDIDATE_LIMIT]
    rows, classes = rows[best_first], classes[best_first]
    found = Detections(from_cxcywh(candidates[rows, :4]), scores[rows, classes], classes)
    return found[suppress(found, selection)]


def suppress(found: Detections, selection: Selection) -> Ints:
    """Indices that survive greedy NMS, of detections sorted best first.

    A box's fate depends only on better boxes, so a prefix that already yields enough survivors gives the exact answer.
    """
    count = 4 * selection.max_detections
    while True:
        groups = np.zeros_like(found.classes[:count]) if selection.agnostic else found.classes[:count]
        kept = _greedy(found.boxes[:count], groups, selection.iou)
        if len(kept) >= selection.max_detections or count >= len(found):
            return kept[: selection.max_detections]
        count *= 3


def _greedy(boxes: Floats, groups: Ints, threshold: float) -> Ints:
    xywh = to_xywh(boxes.astype(np.float64))
    survives = np.zeros(len(boxes), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        ranks = np.arange(len(members), 0, -1, dtype=np.float32)
        survives[members[cv2.dnn.NMSBoxes(xywh[members], ranks, 0, threshold)]] = True  # type: ignore[arg-type]
    return np.flatnonzero(survives)
