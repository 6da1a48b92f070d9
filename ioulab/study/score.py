"""All that a study keeps of one run's last epoch, as its score file holds it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ioulab.errors import IoULabError
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics
from ioulab.evaluation.resampling import image_f1, resampled_ap
from ioulab.system.files import write_json
from ioulab.training.history import EpochRow
from ioulab.utils.boxes import Detections

SHOWN_PER_IMAGE = 100


@dataclass(frozen=True)
class Score:
    """A run that diverged has its history alone."""

    history: list[EpochRow]
    coco: dict[str, float] = field(default_factory=dict)  # the twelve figures
    by_iou: list[float] = field(default_factory=list)
    by_class: list[float | None] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    resampled: list[float] = field(default_factory=list)
    image_f1: list[float] = field(default_factory=list)
    shown: list[list[list[float]]] = field(default_factory=list)  # per image, rows of xyxy, score and class

    @classmethod
    def of(cls, history: list[EpochRow], matching: Matching, metrics: Metrics) -> Score:
        """F1 and the boxes to show are taken at the run's own best threshold."""
        rankings, confidence = list(matching.rankings()), metrics.overall.best_f1_threshold or 0.0
        sure = [one[one.scores > confidence][:SHOWN_PER_IMAGE] for one in matching.found]
        return cls(
            history,
            metrics.coco,
            [float(part[part >= 0].mean()) for part in matching.precision],
            [one.AP for one in metrics.classes],
            matching.error_costs(),
            resampled_ap(rankings).round(7).tolist(),
            image_f1(rankings, confidence).round(4).tolist(),
            [np.column_stack((one.boxes, one.scores, one.classes)).round(2).tolist() for one in sure],
        )

    @classmethod
    def read(cls, path: Path) -> Score:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise IoULabError(f"{path} is damaged. Delete it, and the run is scored again.") from None

    def write(self, path: Path) -> None:
        write_json(path, {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}, indent=None)

    @property
    def diverged(self) -> bool:
        return not self.coco

    def figure(self, key: str) -> float:
        """A model that diverged finds nothing."""
        return self.coco.get(key, 0.0)

    def detections(self, image: int) -> Detections:
        rows = np.array(self.shown[image] if self.shown else [], float).reshape(-1, 6)
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
