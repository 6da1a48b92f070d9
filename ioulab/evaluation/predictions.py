"""A model's detections for a whole split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ioulab.concurrency import prefetch, progress
from ioulab.datasets.records import Record
from ioulab.datasets.store import ImageStore
from ioulab.framing import Letterbox
from ioulab.inference.predictor import Input, Predictor
from ioulab.utils.boxes import Detections

if TYPE_CHECKING:
    from torch import Tensor

Observer = Callable[[Sequence[Record], Sequence[Letterbox], "Tensor"], None]  # of a batch and its raw output


def predict_split(
    predictor: Predictor, images: ImageStore, batch_size: int | None, workers: int, observe: Observer | None = None
) -> list[Detections]:
    """In the split's order."""
    by_shape = sorted(range(len(images)), key=lambda index: predictor.views(images.records[index].size)[0].padded)

    def prepare(index: int) -> tuple[int, Input]:
        return index, predictor.prepare(images[index], images.records[index].size)

    def observe_batch(indices: Sequence[int], views: Sequence[Letterbox], raw: Tensor) -> None:
        if observe:
            observe([images.records[index] for index in indices], views, raw)

    results = predictor.predict(prefetch(prepare, by_shape, workers), batch_size, observe_batch)
    found = dict(iter(progress(results, "Validating", len(images))))
    return [found[index] for index in range(len(images))]
