"""A model's detections for the audit, which are averaged over three views of each image.

A detection that rests on luck, in where the object falls on the grid, loses much of its confidence. The views are
shifted and enlarged, and not mirrored, since a mirror turns some classes into others.
"""

import dataclasses

import numpy as np

from ioulab.audit.overlaps import overlaps
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Record
from ioulab.evaluation.predictions import detect_images
from ioulab.evaluation.views import View, ViewPredictor
from ioulab.inference.predictor import Predictor
from ioulab.system.concurrency import default_workers
from ioulab.utils.boxes import Detections
from ioulab.utils.nms import NmsConfig, suppress

LEAST_CONFIDENCE = 0.01
SHIFTED = View((12, 20))  # about half a cell at strides 8 and 32
ENLARGED = 1.25
SAME_BOX = NmsConfig(confidence=0, iou=0.6, max_detections=None)


def detect_steadily(predictor: Predictor, records: list[Record], class_map: dict[int, int]) -> list[Detections]:
    """Return each image's detections with the dataset's class ids. A fixed-size export has room for one view only."""
    views = [predictor]
    if not predictor.geometry.fills_frame:
        views += [ViewPredictor.of(predictor, SHIFTED), zoomed(predictor, ENLARGED)]
    workers = default_workers()
    by_view = [detect_images(view, ImageCache(records, view.geometry), class_map, None, workers) for view in views]
    return [averaged(image_views) for image_views in zip(*by_view, strict=True)]


def zoomed(predictor: Predictor, factor: float) -> Predictor:
    """Return the predictor with an image size that is about that many times its own."""
    stride = predictor.backend.stride
    width, height = (stride * max(int(factor * side / stride + 0.5), 1) for side in predictor.geometry.frame)
    return dataclasses.replace(predictor, geometry=dataclasses.replace(predictor.geometry, frame=(width, height)))


def averaged(views: tuple[Detections, ...]) -> Detections:
    """Return one detection for each object, with the mean of its confidences and of its boxes in the views."""
    objects = suppress(_best_first(Detections.join(views)), SAME_BOX)
    score_sums = np.zeros(len(objects))
    box_sums = np.zeros((len(objects), 4))
    for view in views:
        object_rows, view_rows, _ = overlaps(objects.boxes, view.boxes, SAME_BOX.iou)
        is_same_class = objects.classes[object_rows] == view.classes[view_rows]
        seen, first = np.unique(object_rows[is_same_class], return_index=True)  # a view is sorted best first
        matches = view[view_rows[is_same_class][first]]
        score_sums[seen] += matches.scores
        box_sums[seen] += matches.scores[:, None] * matches.boxes
    return _best_first(Detections(box_sums / score_sums[:, None], score_sums / len(views), objects.classes))


def _best_first(found: Detections) -> Detections:
    return found[np.argsort(-found.scores, kind="stable")]
