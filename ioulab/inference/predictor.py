"""The one path from image to boxes: letterbox, network, decode, NMS. Training, val.py and detect.py all take it."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from ioulab.imaging.images import Pixels, resize
from ioulab.imaging.letterbox import InputGeometry, Letterbox
from ioulab.inference.tta import other_views
from ioulab.utils.boxes import Candidates, Detections, Size, areas
from ioulab.utils.nms import NmsConfig, select, suppress
from ioulab.utils.tile_merge import join_tiles

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.inference.backends.base import Backend

Tag = TypeVar("Tag")
Observer = Callable[[Sequence[Tag], Sequence[Letterbox], "Tensor"], None]  # of a batch and its raw output


class Input(NamedTuple):
    resized: Pixels
    views: list[Letterbox]


@dataclass(frozen=True)
class _Piece(Generic[Tag]):
    tag: Tag
    input: Input
    view: Letterbox


class Stopwatch:
    """Where threads overlap in one stage, that time counts once."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("pre-process", "inference", "NMS"), 0.0)
        self.images = 0
        self._counted_until = dict.fromkeys(self.seconds, 0.0)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        end = time.perf_counter()
        self.seconds[stage] += max(end - max(start, self._counted_until[stage]), 0)
        self._counted_until[stage] = end

    def milliseconds_per_image(self) -> dict[str, float]:
        return {stage: 1000 * seconds / max(self.images, 1) for stage, seconds in self.seconds.items()}

    def __str__(self) -> str:
        return ", ".join(f"{cost:.1f} ms {stage}" for stage, cost in self.milliseconds_per_image().items())


@dataclass
class Predictor:
    backend: Backend
    geometry: InputGeometry
    nms_config: NmsConfig  # of each tile
    augment: bool = False
    image_limit: int | None = None  # on the detections of all of an image's tiles together

    def __post_init__(self) -> None:
        self.stopwatch, self.most_tiles = Stopwatch(), 1

    def views(self, source: Size) -> list[Letterbox]:
        return self.geometry.views(source, self.backend.stride)

    def prepare(self, pixels: Pixels, source: Size) -> Input:
        """`pixels` may be resized already; boxes come back in the pixels of `source`."""
        with self.stopwatch.timing("pre-process"):
            views = self.views(source)
            return Input(resize(pixels, views[0].resized), views)

    def predict(
        self, inputs: Iterable[tuple[Tag, Input]], batch_size: int | None = None, observe: Observer[Tag] | None = None
    ) -> Iterator[tuple[Tag, Detections]]:
        """In order. Neighbours of one padded shape share a batch."""
        pieces = (_Piece(tag, one, view) for tag, one in inputs for view in one.views)
        usual = self.backend.batch_size(self.geometry.frame)
        batches = _batches(pieces, min(batch_size or usual, self.backend.fixed_batch or sys.maxsize))
        tiles = []
        for done in self.backend.map(lambda batch: zip(batch, self._run(batch, observe), strict=True), batches):
            for piece, found in done:
                tiles.append(found)
                if len(tiles) == len(piece.input.views):
                    yield piece.tag, self._whole_image(tiles, piece.input.views)
                    tiles = []

    def _run(self, batch: list[_Piece[Tag]], observe: Observer[Tag] | None) -> list[Detections]:
        views = [piece.view for piece in batch]
        with self.stopwatch.timing("inference"):
            pixels = np.stack([piece.view.apply(piece.input.resized) for piece in batch])
            raw = self.backend.forward(pixels)
            candidates = self.backend.candidates(raw, views[0].padded, self.nms_config.confidence)
            if self.augment:
                more = other_views(pixels, self.backend.stride, self._candidates)
                candidates = [Candidates.join(views) for views in zip(candidates, *more, strict=True)]
        if observe:
            observe([piece.tag for piece in batch], views, raw)
        with self.stopwatch.timing("NMS"):
            return [
                _in_source(select(rows, self.nms_config), view) for rows, view in zip(candidates, views, strict=True)
            ]

    def warm_up(self) -> None:
        """So that a runtime's compiling is not timed as its inference."""
        self._candidates(np.zeros((1, *self.geometry.frame[::-1], 3), np.uint8))

    def _candidates(self, pixels: Pixels) -> list[Candidates]:
        size = pixels.shape[2], pixels.shape[1]
        return self.backend.candidates(self.backend.forward(pixels), size, self.nms_config.confidence)

    def _whole_image(self, found: list[Detections], views: list[Letterbox]) -> Detections:
        self.stopwatch.images += 1
        self.most_tiles = max(self.most_tiles, len(views))
        if len(views) == 1:
            return found[0]
        with self.stopwatch.timing("NMS"):
            joined = join_tiles(found, np.array([view.window() for view in views]))
            # Soft-NMS has had its say within each tile, and would only fade the twins that tiles share.
            method = "standard" if self.nms_config.method == "soft" else self.nms_config.method
            limit = self.image_limit or max(len(joined), 1)
            return suppress(joined, dataclasses.replace(self.nms_config, max_detections=limit, method=method))

    def speed_line(self) -> str:
        return f"Speed: {self.stopwatch} per image, {self.geometry}"


def _batches(pieces: Iterable[_Piece[Tag]], limit: int) -> Iterator[list[_Piece[Tag]]]:
    for _, run in groupby(pieces, lambda piece: piece.view.padded):
        while batch := list(islice(run, limit)):
            yield batch


def _in_source(found: Detections, view: Letterbox) -> Detections:
    boxes = view.to_source(found.boxes)
    return Detections(boxes, found.scores, found.classes)[areas(boxes) > 0]  # none that lay wholly in the padding
