"""A model's detections for a whole split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ioulab.concurrency import prefetch, progress
from ioulab.datasets.store import ImageStore
from ioulab.inference.predictor import Input, Predictor
from ioulab.utils.boxes import Detections, Size

if TYPE_CHECKING:
    from torch import Tensor

Observer = Callable[[list[int], "Tensor"], None]  # a batch's places in the split, and the network's raw output


def predict_split(
    predictor: Predictor, images: ImageStore, batch_size: int | None, workers: int, observe: Observer | None = None
) -> list[Detections]:
    """In the split's order."""
    by_shape: defaultdict[Size, list[int]] = defaultdict(list)
    for index, record in enumerate(images.records):
        by_shape[predictor.letterbox(record.size).padded].append(index)
    size = batch_size or predictor.backend.batch_size(predictor.frame)
    batches = [group[start : start + size] for group in by_shape.values() for start in range(0, len(group), size)]

    def prepare(batch: list[int]) -> tuple[list[int], list[Input]]:
        return batch, [predictor.prepare(images[index], images.records[index].size) for index in batch]

    found: dict[int, Detections] = {}
    for batch, inputs in progress(prefetch(prepare, batches, workers), "Validating", len(batches), "batch"):
        found.update(zip(batch, predictor.predict(inputs, partial(observe, batch) if observe else None), strict=True))
    return [found[index] for index in range(len(images))]
