"""The figures of one model on one split."""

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
    """Counts at IoU 0.5 of the detections above each of `CONFIDENCES`, with a row for each class that has objects."""

    right: Counts
    wrong: Counts
    objects: Counts  # (classes, 1)

    def __getitem__(self, rows: slice) -> Curves:
        return Curves(self.right[rows], self.wrong[rows], self.objects[rows])

    @property
    def precision(self) -> Floats:
        return np.asarray(self.right / np.maximum(self.right + self.wrong, 1))

    @property
    def recall(self) -> Floats:
        return self.right / self.objects

    @property
    def f1(self) -> Floats:
        return 2 * self.right / (self.right + self.wrong + self.objects)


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

    def to_dict(self) -> dict[str, Any]:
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
    curves = _curves(matching, instances)
    shared = _peak(curves.f1.mean(axis=0))
    is_background = np.array([len(record.boxes) == 0 for record in matching.records])
    backgrounds = int(is_background.sum())
    on_background = is_background[matching.detections.images]

    def of_rows(name: str, rows: slice, image_count: int, alarms: Counts) -> ClassMetrics:
        chosen, precision = curves[rows], matching.precision[..., rows]
        f1 = chosen.f1.mean(axis=0)
        best = _peak(f1)
        return ClassMetrics(
            name,
            int(image_count),
            int(chosen.objects.sum()),
            P=float(chosen.precision[:, shared].mean()),
            R=float(chosen.recall[:, shared].mean()),
            AP=float(precision.mean()),
            AP50=float(precision[AT_IOU_50].mean()),
            AP75=float(precision[AT_IOU_75].mean()),
            best_f1=float(f1[best]),
            best_f1_threshold=float(CONFIDENCES[best]) if f1[best] > 0 else None,
            false_alarms_per_background_image=float(alarms[best] / backgrounds) if backgrounds else None,
        )

    coco = matching.coco_figures()
    alarms = _counts_above(matching, on_background)
    overall = of_rows("all", slice(None), len(matching.records), alarms.sum(axis=0))
    overall = dataclasses.replace(overall, AP=coco["AP"], AP50=coco["AP50"], AP75=coco["AP75"])
    classes = [ClassMetrics(name, 0, 0) for name in names]
    for row, number in enumerate(matching.scored_classes):
        classes[number] = of_rows(names[number], slice(row, row + 1), images[number], alarms[row])
    return Metrics(coco, overall, classes, backgrounds, curves, matching.detection_limit)


def _curves(matching: Matching, instances: np.ndarray) -> Curves:
    right, wrong = (
        _counts_above(matching, chosen)[:-1] for chosen in (matching.outcomes.right, matching.outcomes.wrong)
    )
    return Curves(right, wrong, instances[matching.scored_classes, None].astype(np.int32))


def _counts_above(matching: Matching, chosen: Flags) -> Counts:
    """Counts the chosen detections above each confidence: a row for each scored class, and a last one for the rest."""
    scored = len(matching.scored_classes)
    row_of_class = np.full(matching.class_count, scored)
    row_of_class[matching.scored_classes] = range(scored)
    rows = row_of_class[matching.detections.classes[chosen]]
    columns = (np.searchsorted(CONFIDENCES, matching.scores[chosen]) - 1).clip(0)
    counts = np.zeros((scored + 1, len(CONFIDENCES)), np.int32)
    np.add.at(counts, (rows, columns), 1)
    return counts[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]


def _peak(f1: Floats) -> int:
    """The middle of equal bests, which is the likeliest to hold on other images."""
    best = np.flatnonzero(f1 == f1.max())
    return int(best[len(best) // 2])
