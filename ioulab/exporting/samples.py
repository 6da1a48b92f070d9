"""The images that an export is calibrated, checked and scored on."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.config.options.exporting import ExportOptions
from ioulab.config.options.validation import ValOptions
from ioulab.datasets import shapes
from ioulab.datasets.held_out import Trained
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_dataset, read_dataset_config
from ioulab.datasets.records import Dataset, Record
from ioulab.evaluation.limits import detection_limit
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.evaluation.report import log_limits
from ioulab.imaging.images import Pixels, read_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend
from ioulab.inference.predictor import Predictor
from ioulab.system.concurrency import default_workers, prefetch
from ioulab.system.tables import counted

log = logging.getLogger(__name__)
CHECKED_IMAGES = 4
CALIBRATION_IMAGES = 300
TIMED_RUNS = 12


def drawn_images() -> list[Pixels]:
    """Draw images for a check without a dataset. Every slot is compared, so they need show no known object."""
    return [shapes.draw_scene(np.random.default_rng(seed))[0] for seed in range(CHECKED_IMAGES)]


@dataclass(frozen=True)
class Samples:
    """The parts of --data that an export is calibrated, checked and scored on."""

    dataset: Dataset
    split: str  # the one that is scored
    classes: dict[int, int]  # from the model's class ids to the dataset's
    training: list[Record]  # to calibrate on
    single_class: bool

    @classmethod
    def read(cls, data: Path, model: Trained, options: ExportOptions) -> Samples:
        """Load the splits that are needed, and match the model's class names to the dataset's."""
        present = read_dataset_config(data).splits
        # A dataset with only training images has a validation split made from them.
        split = "val" if "val" in present or "train" in present else next(iter(present), "val")
        calibration_split = "train" if options.int8 and "train" in present else split
        splits = list(dict.fromkeys((calibration_split, split)))
        dataset = load_dataset(data, splits, options.skip_bad, model.with_own_val, reports_leaks=False)
        dataset, (classes,) = align_classes(dataset, [model.meta.names], options.single_cls)
        if options.int8 and calibration_split == split:
            log.info(
                "The dataset has no training split, so INT8 is calibrated on the %s images that also score it.", split
            )
        return cls(dataset, split, classes, dataset.splits[calibration_split], options.single_cls)

    def images(self) -> list[Pixels]:
        """Return the few images on which every output is compared."""
        return [read_image(record.path) for record in self.dataset.splits[self.split][:CHECKED_IMAGES]]

    def calibration(self, meta: ExportMeta) -> list[Pixels]:
        """Return batches of random images, letterboxed as the export's inputs will be."""
        rng = np.random.default_rng(0)
        chosen = rng.permutation(len(self.training))[:CALIBRATION_IMAGES]
        records = [self.training[index] for index in chosen]
        cache = ImageCache(records, meta.geometry)
        resized_images = prefetch(cache.__getitem__, range(len(records)), default_workers())
        inputs = []
        for record, resized in zip(records, resized_images, strict=True):
            letterboxes = meta.geometry.letterboxes(record.size, meta.stride)
            letterbox = letterboxes[rng.integers(len(letterboxes))]
            inputs.append(letterbox.apply(resized).copy())  # a tile would keep its whole image in memory
        log.info("Calibrating INT8 on %s", counted(len(inputs), "image"))
        batch_size = meta.batch_size or 1
        batches = []
        for start in range(0, len(inputs), batch_size):
            indices = np.arange(start, start + batch_size) % len(inputs)  # the last batch wraps around
            batches.append(np.stack([inputs[index] for index in indices]))
        return batches

    def score(self, backend: Backend, geometry: InputGeometry) -> dict[str, float]:
        """Return the back end's COCO metrics on the scored split."""
        predictor = self._scoring_predictor(backend, geometry)
        return match_split(predictor, self.dataset, self.split, self.classes, None, default_workers()).coco_metrics()

    def log_detection_limit(self, backend: Backend, geometry: InputGeometry) -> None:
        """Log how many detections `score` takes, unless that is COCO's number."""
        records = self.dataset.splits[self.split]
        log_limits(records, [detection_limit(records, self._scoring_predictor(backend, geometry))])

    def _scoring_predictor(self, backend: Backend, geometry: InputGeometry) -> Predictor:
        options = ValOptions(single_cls=self.single_class, nms=_nms_of(backend))
        return Predictor(backend, geometry, options.nms_config(tuple(self.classes)))

    def latency(self, backend: Backend, geometry: InputGeometry) -> float:
        """Return the median milliseconds from one decoded image to its boxes, with nothing else running."""
        record = self.dataset.splits[self.split][0]
        pixels = read_image(record.path)
        milliseconds = []
        for _ in range(TIMED_RUNS):
            predictor = Predictor(backend, geometry, ValOptions(task="speed", nms=_nms_of(backend)).nms_config())
            list(predictor.predict([(None, predictor.prepare(pixels, record.size))]))
            milliseconds.append(sum(predictor.stopwatch.milliseconds_per_image().values()))
        return float(np.median(milliseconds))


def _nms_of(backend: Backend) -> Literal["none", "standard"]:
    return "none" if backend.is_nms_free else "standard"
