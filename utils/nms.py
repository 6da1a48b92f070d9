"""From a network's candidates to final detections."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from ioulab.utils.boxes import Candidates, Detections, Floats, Ints, pairwise_iou, to_xywh

CANDIDATE_LIMIT = 30_000  # per image, best first
SOFT_SIGMA = 0.5


@dataclass(frozen=True)
class NmsConfig:
    confidence: float
    iou: float
    max_detections: int
    every_class: bool = False  # validation keeps each class over the threshold for a box; detection keeps the best
    agnostic: bool = False  # boxes suppress each other across classes
    classes: tuple[int, ...] | None = None
    method: Literal["standard", "diou", "soft"] = "standard"


def select(candidates: Candidates, nms_config: NmsConfig) -> Detections:
    """Apply the confidence threshold and NMS to one image's candidates."""
    scores = candidates.scores
    if nms_config.every_class:
        rows, classes = np.nonzero(scores > nms_config.confidence)
    else:
        rows = np.flatnonzero(scores.max(axis=1) > nms_config.confidence)
        classes = scores[rows].argmax(axis=1)
    if nms_config.classes is not None:
        wanted = np.isin(classes, nms_config.classes)
        rows, classes = rows[wanted], classes[wanted]
    best_first = np.argsort(-scores[rows, classes], kind="stable")[:CANDIDATE_LIMIT]
    rows, classes = rows[best_first], classes[best_first]
    return suppress(Detections(candidates.boxes[rows], scores[rows, classes], classes), nms_config)


def suppress(found: Detections, nms_config: NmsConfig) -> Detections:
    """`found` is sorted best first."""
    groups = np.zeros_like(found.classes) if nms_config.agnostic else found.classes
    if nms_config.method != "standard":
        return _one_by_one(found, groups, nms_config)
    # A box's fate depends only on better boxes, so a prefix that yields enough survivors gives the exact answer.
    count = 4 * nms_config.max_detections
    while True:
        kept = _greedy(found.boxes[:count], groups[:count], nms_config.iou)
        if len(kept) >= nms_config.max_detections or count >= len(found):
            return found[kept[: nms_config.max_detections]]
        count *= 3


def _one_by_one(found: Detections, groups: Ints, nms_config: NmsConfig) -> Detections:
    """DIoU-NMS and Soft-NMS: keep the best box left, and lower or clear the scores of its rivals."""
    scores, kept, kept_scores = found.scores.copy(), list[int](), []
    while len(kept) < min(nms_config.max_detections, len(found)) and scores.max() > nms_config.confidence:
        kept.append(best := int(scores.argmax()))
        kept_scores.append(scores[best])
        scores[best] = 0
        rivals = np.flatnonzero((groups == groups[best]) & (scores > nms_config.confidence))
        box, others = found.boxes[best : best + 1], found.boxes[rivals]
        iou = pairwise_iou(box, others)[0]
        if nms_config.method == "soft":
            scores[rivals] *= np.exp(-np.square(iou) / SOFT_SIGMA)
        else:
            scores[rivals] *= iou - _centre_distance(box, others) < nms_config.iou
    return Detections(found.boxes[kept], np.array(kept_scores, scores.dtype), found.classes[kept])


def _centre_distance(box: Floats, others: Floats) -> Floats:
    """DIoU's term."""
    offset = (box[:, :2] + box[:, 2:] - others[:, :2] - others[:, 2:]) / 2
    enclosing = np.maximum(box[:, 2:], others[:, 2:]) - np.minimum(box[:, :2], others[:, :2])
    return np.asarray(np.square(offset).sum(axis=1) / np.maximum(np.square(enclosing).sum(axis=1), 1e-12))


def _greedy(boxes: Floats, groups: Ints, threshold: float) -> Ints:
    xywh = to_xywh(boxes.astype(np.float64))
    survives = np.zeros(len(boxes), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        ranks = np.arange(len(members), 0, -1, dtype=np.float32)
        survives[members[cv2.dnn.NMSBoxes(xywh[members], ranks, 0, threshold)]] = True  # type: ignore[arg-type]
    return np.flatnonzero(survives)
