"""A model's detections for a whole split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ioulab.datasets.classes import SINGLE_CLASS, as_single_class, match_classes
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Dataset, Record
from ioulab.evaluation.limits import detection_limit, fitted_to_split
from ioulab.evaluation.matching import Matching
from ioulab.imaging.letterbox import Letterbox
from ioulab.inference.predictor import Observer, Predictor, PreparedImage
from ioulab.system.concurrency import prefetch, progress
from ioulab.utils.boxes import Detections, Size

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
    """Return the detections of those images, in their order. `observe` is shown each batch's raw output.

    The limits of NMS are fitted to all of `images`, so they are the same for any `indices`.
    """
    predictor = fitted_to_split(predictor, images.records)

    def padded_size(index: int) -> Size:
        return predictor.letterboxes(images.records[index].size)[0].padded

    def prepare(index: int) -> tuple[int, PreparedImage]:
        return index, predictor.prepare(images[index], images.records[index].size)

    def observe_batch(batch: Sequence[int], letterboxes: Sequence[Letterbox], raw: Tensor) -> None:
        if observe:
            observe([images.records[index] for index in batch], letterboxes, raw)

    by_size = sorted(indices, key=padded_size)  # only neighbours of one size can share a batch
    results = predictor.predict(prefetch(prepare, by_size, workers), batch_size, observe_batch)
    detections = dict(iter(progress(results, "Validating", len(indices))))
    return [detections[index] for index in indices]


def align_classes(
    dataset: Dataset, names_by_model: Sequence[Sequence[str]], single_class: bool
) -> tuple[Dataset, list[dict[int, int]]]:
    """Return the dataset to score on, and for each model a map from its class ids to the dataset's."""
    if single_class or {tuple(names) for names in names_by_model} == {SINGLE_CLASS}:
        return as_single_class(dataset), [dict.fromkeys(range(len(names)), 0) for names in names_by_model]
    return dataset, [match_classes(names, dataset.names) for names in names_by_model]


def match_split(
    predictor: Predictor,
    dataset: Dataset,
    split: str,
    class_map: dict[int, int],
    batch_size: int | None,
    workers: int,
    images: ImageCache | None = None,
) -> Matching:
    """Predict a whole split, and match the detections to its objects.

    `class_map` comes from `align_classes`. The predictor must keep only the classes in it. `images` are the split's,
    if the caller keeps them in memory.
    """
    records = dataset.splits[split]
    images = images or ImageCache(records, predictor.geometry)
    image_detections = detect_images(predictor, images, class_map, batch_size, workers)
    return Matching(records, image_detections, len(dataset.names), detection_limit(records, predictor))


def detect_images(
    predictor: Predictor, images: ImageCache, class_map: dict[int, int], batch_size: int | None, workers: int
) -> list[Detections]:
    """Return the detections of each of the images, with the dataset's class ids."""
    dataset_ids = np.array([class_map.get(class_id, -1) for class_id in range(max(class_map) + 1)])
    return [
        Detections(detections.boxes, detections.scores, dataset_ids[detections.classes])
        for detections in predict_split(predictor, images, range(len(images)), batch_size, workers)
    ]
