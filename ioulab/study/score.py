"""All that a study keeps of one run's last epoch, as its score file holds it."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.errors import IoULabError
from ioulab.evaluation.matching import AT_IOU_50, COCO_KEYS, Matching
from ioulab.evaluation.metrics import Metrics
from ioulab.evaluation.resampling import image_f1, resampled_ap
from ioulab.evaluation.views import MIRRORED_VIEWS, SHIFTED_VIEWS
from ioulab.system.files import write_json
from ioulab.training.history import SECONDS, EpochRow
from ioulab.utils.boxes import Detections, Floats

SPARE_BOXES_SHOWN = 100  # on an image, beyond its number of objects


@dataclass(frozen=True)
class Score:
    """Holds a run's results at its last epoch. A run that diverged has only its history."""

    history: list[EpochRow]
    coco: dict[str, float] = field(default_factory=dict)  # COCO's twelve metrics
    by_iou: list[float] = field(default_factory=list)  # mAP at each of the ten IoU thresholds
    by_class: list[float | None] = field(default_factory=list)  # mAP50-95, or None for a class with no objects
    errors: dict[str, float] = field(default_factory=dict)  # the mAP50 that each type of error costs
    resampled: list[float] = field(default_factory=list)  # mAP50-95 on each resampling of the images
    image_f1: list[float] = field(default_factory=list)
    shown: list[list[list[float]]] = field(default_factory=list)  # per image, rows of xyxy, confidence and class
    detection_limit: int | None = None  # per image and class; study format 1 did not record it
    # mAP50-95 on each view. Study format 1 has none, and a run that never trained on mirrored images has no mirrored.
    shifted: list[float] = field(default_factory=list)
    mirrored: list[float] = field(default_factory=list)
    # Study format 3 brought these.
    precision: float | None = None  # with the recall, at the confidence that has the best mean F1
    recall: float | None = None
    ap50_by_class: list[float | None] = field(default_factory=list)
    pr_curve: list[float] = field(default_factory=list)  # the mean precision at each of COCO's recalls, at IoU 0.5

    @classmethod
    def of(cls, history: list[EpochRow], matching: Matching, metrics: Metrics) -> Score:
        """Build a run's score. F1 and the boxes to show are taken at the run's own best confidence threshold."""
        rankings = list(matching.rankings())
        confidence = metrics.overall.best_f1_threshold or 0.0
        return cls(
            history=history,
            coco=metrics.coco,
            by_iou=[float(precision[precision >= 0].mean()) for precision in matching.precision],  # -1 is no objects
            by_class=[class_metrics.AP for class_metrics in metrics.classes],
            errors=matching.error_costs(),
            resampled=resampled_ap(rankings).round(7).tolist(),
            image_f1=image_f1(rankings, confidence).round(4).tolist(),
            shown=[
                _rows_to_show(detections[detections.scores > confidence][: len(record.boxes) + SPARE_BOXES_SHOWN])
                for record, detections in zip(matching.records, matching.image_detections, strict=True)
            ],
            detection_limit=metrics.detection_limit,
            precision=metrics.overall.P,
            recall=metrics.overall.R,
            ap50_by_class=[class_metrics.AP50 for class_metrics in metrics.classes],
            pr_curve=matching.precision[AT_IOU_50].mean(axis=1).round(5).tolist(),
        )

    @classmethod
    def read(cls, path: Path) -> Score:
        """Read a score file."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise IoULabError(f"{path} is damaged. Delete it, and the run is scored again.") from None

    def write(self, path: Path) -> None:
        """Write a score file."""
        write_json(path, vars(self), indent=None)

    @property
    def diverged(self) -> bool:
        """Tell whether the run diverged before its end."""
        return not self.coco

    def metric(self, key: str) -> float:
        """Return one of COCO's metrics, or 'P' or 'R'. A run that diverged finds nothing, so it gets 0."""
        if key in ("P", "R") and not self.diverged:
            value = self.precision if key == "P" else self.recall
            return math.nan if value is None else value
        return self.coco.get(key, 0.0)

    @property
    def seconds(self) -> float:
        """Return the time that the run's epochs took, with their validations."""
        return sum(epoch[SECONDS] for epoch in self.history)

    def to_row(self) -> dict[str, Any]:
        """Return the run's own columns of runs.csv. COCO's -1, for a size with no objects, becomes None."""
        row: dict[str, Any] = {"status": "diverged" if self.diverged else "done", "epochs": len(self.history)}
        row |= {key: None if self.metric(key) < 0 else self.metric(key) for key in COCO_KEYS}
        return row | {"seconds": round(self.seconds)}

    def detections(self, image_index: int) -> Detections:
        """Return the boxes to show on one image."""
        rows = np.array(self.shown[image_index] if self.shown else [], float).reshape(-1, 6)
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


class Basis(enum.Enum):
    """The mAP50-95 on which a study bases its verdicts. It is the least noisy one that all of its runs have."""

    PLAIN = "the images as they are"
    SHIFTED = f"{len(SHIFTED_VIEWS)} shifted views of each image"
    MIRRORED = f"{len(SHIFTED_VIEWS) + len(MIRRORED_VIEWS)} shifted and mirrored views of each image"

    @classmethod
    def of(cls, scores: Sequence[Sequence[Score]]) -> Basis:
        """Return the basis of a study with those scores, by arm and by seed."""
        finished = [score for arm_scores in scores for score in arm_scores if not score.diverged]
        if not finished or not all(score.shifted for score in finished):
            return cls.PLAIN
        return cls.MIRRORED if all(score.mirrored for score in finished) else cls.SHIFTED

    def by_arm(self, scores: Sequence[Sequence[Score]]) -> list[Floats]:
        """Return each arm's mAP50-95 by seed, with NaN for a run that diverged."""
        return [np.array([self._ap(score) for score in arm_scores]) for arm_scores in scores]

    def _ap(self, score: Score) -> float:
        if score.diverged:
            return math.nan
        if self is Basis.PLAIN:
            return score.metric("AP")
        return float(np.mean(score.shifted + score.mirrored if self is Basis.MIRRORED else score.shifted))


def _rows_to_show(kept: Detections) -> list[list[float]]:
    rows: list[list[float]] = np.column_stack((kept.boxes, kept.scores, kept.classes)).round(2).tolist()
    return rows
