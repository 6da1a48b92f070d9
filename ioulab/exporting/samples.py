"""The images that an export is calibrated, checked and scored on."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.config.options.exporting import ExportOptions
from ioulab.config.options.inference import ValOptions
from ioulab.datasets import shapes
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import describe, load_dataset
from ioulab.datasets.records import SPLITS, Dataset, Record
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.imaging.images import Pixels, read_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend
from ioulab.inference.predictor import Predictor
from ioulab.system.concurrency import default_workers, prefetch
from ioulab.system.tables import counted

log = logging.getLogger(__name__)
CHECKED_IMAGES, CALIBRATION_IMAGES, TIMED_RUNS = 4, 300, 12


def drawn_pictures() -> list[Pixels]:
    """For the check without a dataset. Every slot is compared, so they need hold nothing that the model knows."""
    return [shapes.draw_scene(np.random.default_rng(seed))[0] for seed in range(CHECKED_IMAGES)]


@dataclass(frozen=True)
class Samples:
    dataset: Dataset
    split: str  # that is scored
    classes: dict[int, int]
    training: list[Record]  # to calibrate on
    single_class: bool

    @classmethod
    def read(cls, data: Path, names: tuple[str, ...], options: ExportOptions) -> Samples:
        present, calibrates = describe(data).splits, options.int8
        split = "val" if "val" in present or "train" in present else next(iter(present), SPLITS[1])
        source = "train" if calibrates and "train" in present else split
        dataset, (classes,) = align_classes(
            load_dataset(data, list(dict.fromkeys((source, split))), options.skip_bad), [names], options.single_cls
        )
        if calibrates and source == split:
            log.info(
                "The dataset has no training split, so INT8 is calibrated on the %s images that also score it.", split
            )
        return cls(dataset, split, classes, dataset.splits[source], options.single_cls)

    def pictures(self) -> list[Pixels]:
        return [read_image(record.path) for record in self.dataset.splits[self.split][:CHECKED_IMAGES]]

    def calibration(self, meta: ExportMeta) -> list[Pixels]:
        """Batches, framed as the export will see its images."""
        random, geometry = np.random.default_rng(0), meta.geometry
        chosen = ImageCache(
            [self.training[index] for index in random.permutation(len(self.training))[:CALIBRATION_IMAGES]], geometry
        )
        inputs = []
        for record, resized in zip(
            chosen.records, prefetch(chosen.__getitem__, range(len(chosen)), default_workers()), strict=True
        ):
            views = geometry.views(record.size, meta.stride)
            inputs.append(views[random.integers(len(views))].apply(resized).copy())
        log.info("Calibrating INT8 on %s", counted(len(inputs), "image"))
        count = meta.batch_size or 1
        return [
            np.stack([inputs[(start + place) % len(inputs)] for place in range(count)])
            for start in range(0, len(inputs), count)
        ]

    def score(self, backend: Backend, geometry: InputGeometry) -> dict[str, float]:
        predictor = Predictor(
            backend, geometry, ValOptions(single_cls=self.single_class).nms_config(tuple(self.classes))
        )
        return match_split(predictor, self.dataset, self.split, self.classes, None, default_workers()).coco_figures()

    def latency(self, backend: Backend, geometry: InputGeometry) -> float:
        """The median milliseconds from one decoded image to its boxes, with nothing else in flight."""
        record, milliseconds = self.dataset.splits[self.split][0], []
        pixels = read_image(record.path)
        for _ in range(TIMED_RUNS):
            predictor = Predictor(backend, geometry, ValOptions(task="speed").nms_config())
            list(predictor.predict([(None, predictor.prepare(pixels, record.size))]))
            milliseconds.append(sum(predictor.stopwatch.milliseconds_per_image().values()))
        return float(np.median(milliseconds))
