"""The metrics of one model on one split."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ioulab.evaluation.matching import AT_IOU_50, AT_IOU_75, Matching
from ioulab.utils.boxes import Flags, Floats

Counts = NDArray[np.int32]
CONFIDENCES = np.arange(1000) / 1000


@dataclass(frozen=True)
class Curves:
    """These count the detections above each of `CONFIDENCES`, at IoU 0.5. Each class with objects has a row."""

    tp: Counts  # (classes, confidences)
    fp: Counts  # (classes, confidences)
    objects: Counts  # (classes, 1)

    def __getitem__(self, rows: slice) -> Curves:
        return Curves(self.tp[rows], self.fp[rows], self.objects[rows])

    @property
    def precision(self) -> Floats:
        """Return the precision at each confidence, or 0 where no detection is left."""
        return np.asarray(self.tp / np.maximum(self.tp + self.fp, 1))

    @property
    def recall(self) -> Floats:
        """Return the recall at each confidence."""
        return self.tp / self.objects

    @property
    def f1(self) -> Floats:
        """Return the F1 score at each confidence."""
        return 2 * self.tp / (self.tp + self.fp + self.objects)


@dataclass(frozen=True)
class ClassMetrics:
    """These are the metrics of one class, or of all. One is None where it is undefined, as with no objects."""

    name: str
    images: int
    instances: int
    P: float | None = None  # P and R are at the threshold of all classes together
    R: float | None = None
    AP: float | None = None  # shown as mAP50-95
    AP50: float | None = None
    AP75: float | None = None
    best_f1: float | None = None
    best_f1_threshold: float | None = None
    false_alarms_per_background_image: float | None = None  # at that threshold
    best_f1_precision: float | None = None
    best_f1_recall: float | None = None


@dataclass(frozen=True)
class Metrics:
    """These are a model's metrics on a split. Every P and R is taken at the confidence with the best mean F1."""

    coco: dict[str, float]
    overall: ClassMetrics
    classes: list[ClassMetrics]
    background_images: int
    curves: Curves
    detection_limit: int  # per image and class

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as metrics.json holds them."""
        overall = dataclasses.asdict(self.overall)
        del overall["name"]
        return {
            **self.coco,
            "per_class": [dataclasses.asdict(class_metrics) for class_metrics in self.classes],
            **overall,
            "background_images": self.background_images,
            "detection_limit": self.detection_limit,
        }


def measure(matching: Matching, names: Sequence[str]) -> Metrics:
    """Return the overall metrics and each class's."""
    curves = _curves(matching)
    shared_best = _best_index(curves.f1.mean(axis=0))
    is_background = np.array([len(record.boxes) == 0 for record in matching.records])
    background_count = int(is_background.sum())
    false_alarms = _counts_above(matching, is_background[matching.detections.images])

    def mean_of_rows(name: str, rows: slice, image_count: int, alarms: Counts) -> ClassMetrics:
        """Return the metrics of those scored classes together."""
        row_curves = curves[rows]
        coco_precision = matching.precision[..., rows]
        f1 = row_curves.f1.mean(axis=0)
        best = _best_index(f1)
        return ClassMetrics(
            name,
            images=image_count,
            instances=int(row_curves.objects.sum()),
            P=float(row_curves.precision[:, shared_best].mean()),
            R=float(row_curves.recall[:, shared_best].mean()),
            AP=float(coco_precision.mean()),
            AP50=float(coco_precision[AT_IOU_50].mean()),
            AP75=float(coco_precision[AT_IOU_75].mean()),
            best_f1=float(f1[best]),
            best_f1_threshold=float(CONFIDENCES[best]) if f1[best] > 0 else None,
            false_alarms_per_background_image=float(alarms[best] / background_count) if background_count else None,
            best_f1_precision=float(row_curves.precision[:, best].mean()),
            best_f1_recall=float(row_curves.recall[:, best].mean()),
        )

    coco = matching.coco_metrics()
    overall = mean_of_rows("all", slice(None), len(matching.records), false_alarms.sum(axis=0))
    overall = dataclasses.replace(overall, AP=coco["AP"], AP50=coco["AP50"], AP75=coco["AP75"])  # to the last bit
    image_counts = _images_per_class(matching)
    classes = [ClassMetrics(name, images=0, instances=0) for name in names]
    for row, class_id in enumerate(matching.scored_classes):
        image_count = int(image_counts[class_id])
        classes[class_id] = mean_of_rows(names[class_id], slice(row, row + 1), image_count, false_alarms[row])
    return Metrics(coco, overall, classes, background_count, curves, matching.detection_limit)


def _images_per_class(matching: Matching) -> np.ndarray:
    """Count, for each class, the images that have an object of it."""
    class_count = matching.class_count
    pairs = matching.objects.images * class_count + matching.objects.classes  # one integer per (image, class)
    distinct_pairs = np.unique(pairs[~matching.ignored])
    return np.bincount(distinct_pairs % class_count, minlength=class_count)


def _curves(matching: Matching) -> Curves:
    instances = np.bincount(matching.objects.classes[~matching.ignored], minlength=matching.class_count)
    return Curves(
        tp=_counts_above(matching, matching.matches.tp)[:-1],
        fp=_counts_above(matching, matching.matches.fp)[:-1],
        objects=instances[matching.scored_classes, None].astype(np.int32),
    )


def _counts_above(matching: Matching, chosen: Flags) -> Counts:
    """Count the chosen detections above each confidence. Each scored class has a row, and the rest share the last."""
    scored_count = len(matching.scored_classes)
    row_of_class = np.full(matching.class_count, scored_count)
    row_of_class[matching.scored_classes] = range(scored_count)
    rows = row_of_class[matching.detections.classes[chosen]]
    columns = (np.searchsorted(CONFIDENCES, matching.scores[chosen]) - 1).clip(0)
    histogram = np.zeros((scored_count + 1, len(CONFIDENCES)), np.int32)
    np.add.at(histogram, (rows, columns), 1)
    return histogram[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]  # summed from the highest confidence down


def _best_index(f1: Floats) -> int:
    """Return the index of the best F1. Among equals it is the middle one, the likeliest to hold on other images."""
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2])
