"""What scoring one model gives."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ioulab.config.options.validation import ValOptions
from ioulab.datasets.records import Dataset
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics
from ioulab.inference.loading import LoadedModel
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Floats


@dataclass(frozen=True)
class Validation:
    """This is the result on one split of one model, or of another tool's predictions.json."""

    weights: Path
    metrics: Metrics
    folder: Path
    loss: str | None = None  # a predictions.json has no loss, size or speed
    image_size: int | None = None
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # per image, by stage
    resampled: Floats | None = None  # mAP50-95 on resampled images, if there are other models to compare with
    thresholds: Path | None = None  # the file that was written, or that the thresholds came from
    at_thresholds: list[dict[str, Any]] | None = None  # what detection gives with it: for all classes, then for each
    report: Path | None = None  # the page of --report
    findings: list[dict[str, Any]] | None = None  # what that page opens with

    def __repr__(self) -> str:
        return f"<Validation: mAP50-95 {self.metrics.coco['AP']:.3f}, {self.weights}>"

    def to_dict(self) -> dict[str, object]:
        """Return the metrics, with the model's details and speed, as metrics.json holds them."""
        details: dict[str, object] = {
            "weights": str(self.weights),
            "loss": self.loss,
            "imgsz": self.image_size,
            "ms_per_image": self.milliseconds,
        }
        if self.at_thresholds:
            details["at_thresholds"] = self.at_thresholds
        if self.findings:
            details["findings"] = self.findings
        return self.metrics.to_dict() | details


class Scored(NamedTuple):
    """This is a model that has just been scored, with all that it takes to run it again."""

    model: LoadedModel
    predictor: Predictor
    class_map: dict[int, int]
    dataset: Dataset
    matching: Matching
    metrics: Metrics
    options: ValOptions

    @property
    def split(self) -> str:
        """Return the name of the split that was scored."""
        return self.options.split
