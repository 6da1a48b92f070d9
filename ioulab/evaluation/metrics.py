"""The figures of one model on one split."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ioulab.evaluation.matching import AT_IOU_50, AT_IOU_75, Matching
from ioulab.utils.boxes import Floats

CONFIDENCES = np.arange(1000) / 1000


@dataclass(frozen=True)
class Curves:
    """(classes, confidences) each, at IoU 0.5, counting detections above each of `CONFIDENCES`."""

    precision: Floats
    recall: Floats
    f1: Floats
    background_alarms: Floats  # in all, on images with no objects


@dataclass(frozen=True)
class ClassMetrics:
    """A figure is None where it has no meaning, as for a class with no objects."""

    name: str
    images: int
    instances: int
    P: float | None = None
    R: float | None = None
    AP: float | None = None
    AP50: float | None = None
    AP75: float | None = None
    best_f1: float | None = None
    best_f1_threshold: float | None = None
    false_alarms_per_background_image: float | None = None  # at that threshold


@dataclass(frozen=True)
class Metrics:
    coco: dict[str, float]
    overall: ClassMetrics  # its threshold is the one with the best mean F1, and every P and R is taken there
    classes: list[ClassMetrics]
    background_images: int
    curves: Curves
    detection_limit: int  # per image and class

    def plain(self) -> dict[str, Any]:
        """As metrics.json holds them."""
        overall = {key: value for key, value in dataclasses.asdict(self.overall).items() if key != "name"}
        per_class = [dataclasses.asdict(one) for one in self.classes]
        return {
            **self.coco,
            "per_class": per_class,
            **overall,
            "background_images": self.background_images,
            "detection_limit": self.detection_limit,
        }


def measure(matching: Matching, names: Sequence[str]) -> Metrics:
    counted = ~matching.ignored
    instances = np.bincount(matching.objects.classes[counted], minlength=len(names))
    showing = np.unique(matching.objects.images[counted] * len(names) + matching.objects.classes[counted])
    images = np.bincount(showing % len(names), minlength=len(names))
    curves, present = _curves(matching, instances), instances > 0
    backgrounds = sum(len(record.boxes) == 0 for record in matching.records)
    shared = _peak(curves.f1[present].mean(axis=0))

    def of_classes(name: str, chosen: Any, image_count: int) -> ClassMetrics:
        scored = np.intersect1d(chosen, np.flatnonzero(present))
        if not len(scored):
            return ClassMetrics(name, 0, 0)
        f1, precision = curves.f1[scored].mean(axis=0), matching.precision[..., scored]
        best = _peak(f1)
        return ClassMetrics(
            name,
            int(image_count),
            int(instances[scored].sum()),
            P=float(curves.precision[scored, shared].mean()),
            R=float(curves.recall[scored, shared].mean()),
            AP=float(precision.mean()),
            AP50=float(precision[AT_IOU_50].mean()),
            AP75=float(precision[AT_IOU_75].mean()),
            best_f1=float(f1[best]),
            best_f1_threshold=float(CONFIDENCES[best]) if f1[best] > 0 else None,
            false_alarms_per_background_image=float(curves.background_alarms[chosen, best].sum() / backgrounds)
            if backgrounds
            else None,
        )

    coco = matching.coco_figures()
    overall = of_classes("all", np.arange(len(names)), len(matching.records))
    overall = dataclasses.replace(overall, AP=coco["AP"], AP50=coco["AP50"], AP75=coco["AP75"])
    classes = [of_classes(name, [number], images[number]) for number, name in enumerate(names)]
    return Metrics(coco, overall, classes, backgrounds, curves, matching.detection_limit)


def _curves(matching: Matching, instances: np.ndarray) -> Curves:
    detections, outcomes = matching.detections, matching.outcomes
    cells = detections.classes * len(CONFIDENCES) + (np.searchsorted(CONFIDENCES, matching.scores) - 1).clip(0)

    def above(chosen: np.ndarray) -> Floats:
        counts = np.bincount(cells[chosen], minlength=len(instances) * len(CONFIDENCES)).reshape(len(instances), -1)
        return counts[:, ::-1].cumsum(axis=1, dtype=float)[:, ::-1]

    is_background = np.array([len(record.boxes) == 0 for record in matching.records])
    right, wrong, wanted = above(outcomes.right), above(outcomes.wrong), instances[:, None]
    return Curves(
        precision=right / np.maximum(right + wrong, 1),
        recall=right / np.maximum(wanted, 1),
        f1=2 * right / np.maximum(right + wrong + wanted, 1),
        background_alarms=above(is_background[detections.images]),
    )


def _peak(f1: Floats) -> int:
    """The middle of equal bests, which is the likeliest to hold on other images."""
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2])
