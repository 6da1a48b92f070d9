"""A model's detections for a whole split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ioulab.datasets.classes import SINGLE_CLASS, as_single_class, match_classes
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Dataset, Record
from ioulab.evaluation.matching import Matching
from ioulab.imaging.letterbox import Letterbox
from ioulab.inference.predictor import Input, Observer, Predictor
from ioulab.system.concurrency import prefetch, progress
from ioulab.utils.boxes import Detections

if TYPE_CHECKING:
    from torch import Tensor


def predict_split(
    predictor: Predictor,
    images: ImageCache,
    indices: Sequence[int],
    batch_size: int | None,
    workers: int,
    observe: Observer[Record] | None = None,
) -> list[Detections]:
    """Of those images, in their order."""
    by_shape = sorted(indices, key=lambda index: predictor.views(images.records[index].size)[0].padded)

    def prepare(index: int) -> tuple[int, Input]:
        return index, predictor.prepare(images[index], images.records[index].size)

    def observe_batch(batch: Sequence[int], views: Sequence[Letterbox], raw: Tensor) -> None:
        if observe:
            observe([images.records[index] for index in batch], views, raw)

    results = predictor.predict(prefetch(prepare, by_shape, workers), batch_size, observe_batch)
    found = dict(iter(progress(results, "Validating", len(indices))))
    return [found[index] for index in indices]


def align_classes(
    dataset: Dataset, names: Sequence[Sequence[str]], single_class: bool
) -> tuple[Dataset, list[dict[int, int]]]:
    """The dataset to score on, and for each model's class names, the dataset's number of each class that it has."""
    if single_class or all(one == SINGLE_CLASS for one in names):
        return as_single_class(dataset), [dict.fromkeys(range(len(one)), 0) for one in names]
    return dataset, [match_classes(one, dataset.names) for one in names]


def match_split(
    predictor: Predictor, dataset: Dataset, split: str, classes: dict[int, int], batch_size: int | None, workers: int
) -> Matching:
    """`classes` is from `align_classes`, and the predictor selects no others."""
    images = ImageCache(dataset.splits[split], predictor.geometry)
    renumbered = np.array([classes.get(number, -1) for number in range(max(classes) + 1)])
    found = [
        Detections(one.boxes, one.scores, renumbered[one.classes])
        for one in predict_split(predictor, images, range(len(images)), batch_size, workers)
    ]
    return Matching(images.records, found, len(dataset.names), predictor.most_tiles)
