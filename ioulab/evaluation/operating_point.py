"""Finding a threshold for each class that gives a wanted precision or recall, in detection's own boxes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ioulab.config.operating_point import OperatingPoint, deciding_options
from ioulab.config.options.inference import DETECT_CONFIDENCE, DetectorOptions
from ioulab.config.options.validation import VAL_NMS
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Dataset
from ioulab.evaluation.limits import COCO_DETECTIONS
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.predictions import detect_images
from ioulab.inference.frames import detection_batch_size
from ioulab.inference.loading import LoadedModel
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Floats

MOST_TRIALS = 5
LEAST_DECIMALS = 3


class Target(NamedTuple):
    """This is the precision, or the recall, that each class should have at least."""

    metric: Literal["precision", "recall"]
    value: float

    def __str__(self) -> str:
        return f"{self.metric} {self.value:g}"


class Tally(NamedTuple):
    """This counts the detections of one class, or of all, at IoU 0.5."""

    tp: int
    fp: int
    objects: int

    @property
    def precision(self) -> float | None:
        """Return the share of the detections that are right, or None if there are none."""
        return self.tp / (self.tp + self.fp) if self.tp + self.fp else None

    @property
    def recall(self) -> float | None:
        """Return the share of the objects that are found, or None if there are none."""
        return self.tp / self.objects if self.objects else None

    def reached(self, target: Target) -> float:
        """Return the target's metric, or 0 where that is undefined."""
        return (self.precision if target.metric == "precision" else self.recall) or 0

    def shortfall(self, target: Target) -> float:
        """Return how far this is below the target, or 0."""
        return max(target.value - self.reached(target), 0)


@dataclass(frozen=True)
class Trial:
    """This is what detection gives on a split with some thresholds."""

    point: OperatingPoint
    tallies: list[Tally]  # by the dataset's class id

    @property
    def total(self) -> Tally:
        """Return the tally of all classes' boxes together."""
        return Tally(*map(sum, zip(*self.tallies, strict=True)))


@dataclass(frozen=True)
class SplitDetector:
    """This runs one model on one split as detect does."""

    model: LoadedModel
    dataset: Dataset
    split: str
    class_map: dict[int, int]  # from the model's class ids to the dataset's
    options: DetectorOptions  # those that the user gave
    workers: int

    def try_out(self, point: OperatingPoint) -> Trial:
        """Detect with those thresholds, and count the right and the wrong boxes."""
        matching = self._match(self.model.detection_predictor(self.options, tuple(self.class_map), point))
        counted_classes = (
            matching.detections.classes[matching.matches.tp],
            matching.detections.classes[matching.matches.fp],
            matching.objects.classes[~matching.ignored],
        )
        columns = [np.bincount(classes, minlength=matching.class_count).tolist() for classes in counted_classes]
        return Trial(point, list(itertools.starmap(Tally, zip(*columns, strict=True))))

    def search(self, target: Target) -> Trial:
        """Find the thresholds for the target.

        Whether a box survives NMS depends only on better boxes, so one pass at a low confidence shows what every
        threshold gives. But weak boxes take part in joining tiles, and --max-det is shared by the classes. So the
        thresholds are tried out, and a class that falls short aims higher.
        """
        curves = self._curves(target)
        cuts = {class_id: curve.cut_for(target.value) for class_id, curve in curves.items()}
        trials = []
        for _ in range(MOST_TRIALS):
            trial = self.try_out(
                self._point({class_id: curves[class_id].threshold(cut) for class_id, cut in cuts.items()})
            )
            trials.append(trial)
            tried = dict(cuts)
            for class_id, curve in curves.items():
                if shortfall := trial.tallies[class_id].shortfall(target):
                    cuts[class_id] = curve.cut_for(curve.aimed[cuts[class_id]] + shortfall)
            if cuts == tried:
                break
        return min(trials, key=lambda trial: sum(tally.shortfall(target) for tally in trial.tallies))

    def _point(self, thresholds: Mapping[int, float]) -> OperatingPoint:
        """Return the model's point for thresholds by the dataset's class id. Other classes keep detect's default."""
        confidences = [DETECT_CONFIDENCE] * len(self.model.meta.names)
        for own, found in self.class_map.items():
            confidences[own] = thresholds.get(found, DETECT_CONFIDENCE)
        return OperatingPoint(tuple(confidences), deciding_options(self.options.given()))

    def _curves(self, target: Target) -> dict[int, ClassCurve]:
        """Detect down to val's confidence, and return the curve of each class that has a right detection."""
        predictor = self.model.detection_predictor(self.options, tuple(self.class_map))
        floor = self.options.conf_thres if isinstance(self.options.conf_thres, float) else VAL_NMS.confidence
        nms_config = dataclasses.replace(
            predictor.nms_config,
            confidence=floor,
            max_detections=self.options.max_det or VAL_NMS.max_detections,
            max_candidates=VAL_NMS.max_candidates,
        )
        matching = self._match(predictor.with_nms(nms_config))
        found_classes = np.unique(matching.detections.classes[matching.matches.tp])
        return {class_id: ClassCurve.of(matching, class_id, target, floor) for class_id in found_classes.tolist()}

    def _match(self, predictor: Predictor) -> Matching:
        batch_size = detection_batch_size(predictor.backend)
        images = ImageCache(self.dataset.splits[self.split], predictor.geometry)
        found = detect_images(predictor, images, self.class_map, batch_size, self.workers)
        every_detection = max(COCO_DETECTIONS, *map(len, found))  # COCO's limit would hide false alarms
        return Matching(images.records, found, len(self.dataset.names), every_detection)


@dataclass(frozen=True)
class ClassCurve:
    """This has an entry for each place at which a threshold can cut one class's detections, best score first."""

    lowest_kept: Floats
    highest_dropped: Floats
    aimed: Floats  # the target's metric
    other: Floats  # the recall if the target is a precision, and the other way round

    @classmethod
    def of(cls, matching: Matching, class_id: int, target: Target, floor: float) -> ClassCurve:
        """Return a class's curve. The detections are those above `floor`."""
        matches = matching.matches
        rows = np.flatnonzero((matching.detections.classes == class_id) & (matches.tp | matches.fp))
        rows = rows[np.argsort(-matching.scores[rows], kind="stable")]
        scores = matching.scores[rows]
        next_scores = np.append(scores[1:], floor)
        cuts = np.flatnonzero(scores > next_scores)  # equal scores cannot be parted
        tp = matches.tp[rows].cumsum()[cuts]
        precision = tp / (cuts + 1)
        recall = tp / np.count_nonzero((matching.objects.classes == class_id) & ~matching.ignored)
        metrics = (precision, recall) if target.metric == "precision" else (recall, precision)
        return cls(scores[cuts], next_scores[cuts], *metrics)

    def cut_for(self, aim: float) -> int:
        """Of the cuts that reach the aim, or come nearest to it, return the best in the other metric."""
        reaching = np.flatnonzero(self.aimed >= min(aim, self.aimed.max()))
        best = reaching[self.other[reaching] == self.other[reaching].max()]
        return int(best[self.aimed[best].argmax()])  # more than the aim, where that costs nothing

    def threshold(self, cut: int) -> float:
        """Return a short number well between the cut's two scores, so that a runtime's rounding changes no box."""
        kept = float(self.lowest_kept[cut])
        dropped = float(self.highest_dropped[cut])
        middle = (dropped + kept) / 2
        roundings = (round(middle, decimals) for decimals in itertools.count(LEAST_DECIMALS))
        threshold = next(rounded for rounded in roundings if abs(rounded - middle) <= (kept - dropped) / 4)
        return threshold if np.float32(threshold) < np.float32(kept) else dropped  # scores are compared in float32
