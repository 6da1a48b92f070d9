"""From a network's candidates to final detections."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from ioulab.utils.boxes import Candidates, Detections, Floats, Ints, pairwise_iou, to_xywh

SOFT_SIGMA = 0.5


@dataclass(frozen=True)
class NmsConfig:
    """The thresholds and the method that turn candidates into detections."""

    confidence: float
    iou: float
    max_detections: int | None  # None for no limit
    every_class: bool = False  # validation keeps each class over the threshold for a box; detection keeps the best
    agnostic: bool = False  # boxes suppress each other across classes
    classes: tuple[int, ...] | None = None  # the only classes to keep
    method: Literal["standard", "diou", "soft", "none"] = "standard"
    max_candidates: int | None = None  # NMS starts from the best that many
    class_confidences: tuple[float, ...] | None = None  # a threshold by class id; `confidence` is then the lowest

    def with_confidences(self, confidences: float | tuple[float, ...]) -> "NmsConfig":
        """Return these settings with another threshold: one for all classes, or one for each."""
        if isinstance(confidences, tuple):
            return dataclasses.replace(self, confidence=min(confidences), class_confidences=confidences)
        return dataclasses.replace(self, confidence=confidences, class_confidences=None)


def select(candidates: Candidates, nms_config: NmsConfig) -> Detections:
    """Apply the confidence threshold and NMS to one image's candidates."""
    scores = candidates.scores
    if nms_config.every_class:
        indices, classes = np.nonzero(scores > nms_config.confidence)
    else:
        indices = np.flatnonzero(scores.max(axis=1) > nms_config.confidence)
        classes = scores[indices].argmax(axis=1)
    if nms_config.classes is not None:
        is_wanted = np.isin(classes, nms_config.classes)
        indices = indices[is_wanted]
        classes = classes[is_wanted]
    best_first = np.argsort(-scores[indices, classes], kind="stable")[: nms_config.max_candidates]
    indices = indices[best_first]
    classes = classes[best_first]
    found = Detections(candidates.boxes[indices], scores[indices, classes], classes)
    if nms_config.class_confidences is None:
        return suppress(found, nms_config)
    # The classes' thresholds come last. So one class's threshold never changes which boxes of another class are kept.
    kept = suppress(found, dataclasses.replace(nms_config, max_detections=None))
    thresholds = np.array(nms_config.class_confidences, kept.scores.dtype)
    return kept[kept.scores > thresholds[kept.classes]][: nms_config.max_detections]


def suppress(found: Detections, nms_config: NmsConfig) -> Detections:
    """Apply NMS to detections that are sorted best first."""
    if nms_config.method == "none":
        if nms_config.agnostic:  # an export lists a box once for each of its likely classes
            _, first_rows = np.unique(found.boxes, axis=0, return_index=True)
            found = found[np.sort(first_rows)]
        return found[: nms_config.max_detections]
    groups = np.zeros_like(found.classes) if nms_config.agnostic else found.classes
    if nms_config.method != "standard":
        return _soft_or_diou_nms(found, groups, nms_config)
    limit = nms_config.max_detections or len(found)
    # Only better boxes can suppress a box. So if enough of the best boxes survive, the rest need not be looked at.
    count = 4 * limit
    while True:
        kept = _standard_nms(found.boxes[:count], groups[:count], nms_config.iou)
        if len(kept) >= limit or count >= len(found):
            return found[kept[:limit]]
        count *= 3


def _standard_nms(boxes: Floats, groups: Ints, threshold: float) -> Ints:
    """Return the indices of the boxes that survive within their group. The boxes are sorted best first."""
    xywh = to_xywh(boxes.astype(np.float64))
    survives = np.zeros(len(boxes), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        falling_scores = np.arange(len(members), 0, -1, dtype=np.float32)  # so that OpenCV keeps this order
        kept = cv2.dnn.NMSBoxes(xywh[members], falling_scores, 0, threshold)  # type: ignore[arg-type]
        survives[members[kept]] = True
    return np.flatnonzero(survives)


def _soft_or_diou_nms(found: Detections, groups: Ints, nms_config: NmsConfig) -> Detections:
    """Keep the best box that is left, lower or clear the scores of the others in its group, and repeat."""
    scores = found.scores.copy()
    kept: list[int] = []
    kept_scores = []
    limit = min(nms_config.max_detections or len(found), len(found))
    while len(kept) < limit and scores.max() > nms_config.confidence:
        best = int(scores.argmax())
        kept.append(best)
        kept_scores.append(scores[best])
        scores[best] = 0
        rivals = np.flatnonzero((groups == groups[best]) & (scores > nms_config.confidence))
        best_box = found.boxes[best : best + 1]
        rival_boxes = found.boxes[rivals]
        iou = pairwise_iou(best_box, rival_boxes)[0]
        if nms_config.method == "soft":
            scores[rivals] *= np.exp(-np.square(iou) / SOFT_SIGMA)
        else:
            survives = iou - _centre_distance(best_box, rival_boxes) < nms_config.iou
            scores[rivals[~survives]] = 0
    return Detections(found.boxes[kept], np.array(kept_scores, scores.dtype), found.classes[kept])


def _centre_distance(box: Floats, others: Floats) -> Floats:
    """Return DIoU's term. `iou.centre_distance` is the same in torch, which an export must run without."""
    offset = (box[:, :2] + box[:, 2:] - others[:, :2] - others[:, 2:]) / 2
    enclosing = np.maximum(box[:, 2:], others[:, 2:]) - np.minimum(box[:, :2], others[:, :2])
    return np.asarray(np.square(offset).sum(axis=1) / np.maximum(np.square(enclosing).sum(axis=1), 1e-12))
