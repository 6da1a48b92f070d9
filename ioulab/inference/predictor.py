"""The one path from image to boxes: letterbox, network, decode, NMS. Training, val.py and detect.py all take it."""

from __future__ import annotations

import copy
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from ioulab.imaging.images import Pixels, resize, size_of
from ioulab.imaging.letterbox import InputGeometry, Letterbox
from ioulab.inference.tta import other_views
from ioulab.system.concurrency import prefetch
from ioulab.utils.boxes import Candidates, Detections, Size, areas
from ioulab.utils.nms import NmsConfig, select, suppress
from ioulab.utils.tile_merge import join_tiles

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.inference.backends.base import Backend

Tag = TypeVar("Tag")  # whatever the caller attaches to an image, to know its detections by
Observer = Callable[[Sequence[Tag], Sequence[Letterbox], "Tensor"], None]  # is shown each batch's raw output
# A CPU is fastest while a batch's features stay in its cache. A GPU needs many images at once.
CPU_BATCH_PIXELS = 640 * 640
GPU_BATCH_PIXELS = 32 * 640 * 640
LARGEST_BATCH = 32


class PreparedImage(NamedTuple):
    """A resized image, and the letterbox of each network input that it gives: one, or one per tile."""

    resized: Pixels
    letterboxes: list[Letterbox]


@dataclass(frozen=True)
class _BatchItem(Generic[Tag]):
    """One network input: a whole image, or one of its tiles."""

    tag: Tag
    image: PreparedImage
    letterbox: Letterbox


class Stopwatch:
    """Adds up the time of each stage. Time in which several threads are in one stage counts once."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("pre-process", "inference", "NMS"), 0.0)
        self.images = 0
        self._counted_until = dict.fromkeys(self.seconds, 0.0)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the time of a `with` block to that stage."""
        start = time.perf_counter()
        yield
        end = time.perf_counter()
        self.seconds[stage] += max(end - max(start, self._counted_until[stage]), 0)
        self._counted_until[stage] = end

    def milliseconds_per_image(self) -> dict[str, float]:
        """Return each stage's mean time."""
        return {stage: 1000 * seconds / max(self.images, 1) for stage, seconds in self.seconds.items()}

    def __str__(self) -> str:
        return ", ".join(f"{cost:.1f} ms {stage}" for stage, cost in self.milliseconds_per_image().items())


@dataclass
class Predictor:
    """Turns images into detections with any back end. It also decides how batches are spread over a CPU's cores.

    `stopwatch` adds up the times of all calls so far. It never affects a detection.
    """

    backend: Backend
    geometry: InputGeometry
    nms_config: NmsConfig  # for each tile, if there are tiles
    augment: bool = False
    image_limit: int | None = None  # --max-det, on the detections of all of an image's tiles together
    max_parallel_batches: int | None = None  # 1 gives each batch all the cores; None takes the back end's limit

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch()

    def with_nms(self, nms_config: NmsConfig) -> Predictor:
        """Return a predictor with other NMS settings, which shares this one's stopwatch."""
        changed = copy.copy(self)
        changed.nms_config = nms_config
        return changed

    def letterboxes(self, source: Size) -> list[Letterbox]:
        """Return the letterbox of each network input that an image of that size gives."""
        return self.geometry.letterboxes(source, self.backend.stride)

    def prepare(self, pixels: Pixels, source: Size) -> PreparedImage:
        """Resize an image, unless it is resized already. `source` is its original size, in which boxes come back."""
        with self.stopwatch.timing("pre-process"):
            letterboxes = self.letterboxes(source)
            return PreparedImage(resize(pixels, letterboxes[0].resized), letterboxes)

    def predict(
        self,
        images: Iterable[tuple[Tag, PreparedImage]],
        batch_size: int | None = None,
        observe: Observer[Tag] | None = None,
    ) -> Iterator[tuple[Tag, Detections]]:
        """Yield each image's tag and detections, in order. Neighbouring inputs of one padded shape share a batch."""
        items = (_BatchItem(tag, image, letterbox) for tag, image in images for letterbox in image.letterboxes)
        batches = _batches(items, self._batch_size(batch_size))
        tiles = []
        for item, found in self._detect_in_batches(batches, observe):
            tiles.append(found)
            if len(tiles) == len(item.image.letterboxes):
                yield item.tag, self._whole_image(tiles, item.image.letterboxes)
                tiles = []

    def warm_up(self) -> None:
        """Run a blank image, so that the time a runtime takes to compile is not counted as inference."""
        width, height = self.geometry.frame
        self._candidates(np.zeros((1, height, width, 3), np.uint8))

    def speed_line(self) -> str:
        """Return the line that reports the time per image."""
        return f"Speed: {self.stopwatch} per image, {self.geometry}"

    def _batch_size(self, requested: int | None) -> int:
        fixed = self.backend.fixed_batch
        if fixed:
            return min(requested or fixed, fixed)
        width, height = self.geometry.frame
        pixels = CPU_BATCH_PIXELS if self.backend.is_on_cpu else GPU_BATCH_PIXELS
        return requested or max(1, min(LARGEST_BATCH, pixels // (width * height)))

    def _detect_in_batches(
        self, batches: Iterator[list[_BatchItem[Tag]]], observe: Observer[Tag] | None
    ) -> Iterator[tuple[_BatchItem[Tag], Detections]]:
        """Run the batches, in order. A CPU gets more done with a batch on each core than with all cores on one."""

        def detect(batch: list[_BatchItem[Tag]]) -> Iterator[tuple[_BatchItem[Tag], Detections]]:
            return zip(batch, self._detect_batch(batch, observe), strict=True)

        first_two = list(islice(batches, 2))
        batches = chain(first_two, batches)
        parallel = self._parallel_batches() if len(first_two) == 2 else 1
        if parallel == 1:
            results: Iterator[Iterator[tuple[_BatchItem[Tag], Detections]]] = map(detect, batches)
        else:
            results = prefetch(detect, batches, parallel, partial(self.backend.share_cores, parallel))
        for result in results:
            yield from result

    def _parallel_batches(self) -> int:
        backend = self.backend
        if not backend.is_on_cpu:
            return 1
        possible = min(backend.threads, backend.max_parallel_batches)
        return min(possible, self.max_parallel_batches or possible)

    def _detect_batch(self, batch: list[_BatchItem[Tag]], observe: Observer[Tag] | None) -> list[Detections]:
        letterboxes = [item.letterbox for item in batch]
        with self.stopwatch.timing("inference"):
            pixels = np.stack([item.letterbox.apply(item.image.resized) for item in batch])
            raw = self.backend.forward(pixels)
            candidates = self.backend.candidates(raw, letterboxes[0].padded, self.nms_config.confidence)
            if self.augment:
                others = other_views(pixels, self.backend.stride, self._candidates)
                candidates = [Candidates.join(parts) for parts in zip(candidates, *others, strict=True)]
        if observe:
            observe([item.tag for item in batch], letterboxes, raw)
        with self.stopwatch.timing("NMS"):
            selected = [select(found, self.nms_config) for found in candidates]
            return [_in_source(found, letterbox) for found, letterbox in zip(selected, letterboxes, strict=True)]

    def _candidates(self, pixels: Pixels) -> list[Candidates]:
        size = size_of(pixels[0])
        return self.backend.candidates(self.backend.forward(pixels), size, self.nms_config.confidence)

    def _whole_image(self, found: list[Detections], letterboxes: list[Letterbox]) -> Detections:
        """Count a finished image, and merge its tiles' detections."""
        self.stopwatch.images += 1
        if len(letterboxes) == 1:
            return found[0]
        with self.stopwatch.timing("NMS"):
            joined = join_tiles(found, np.array([letterbox.window() for letterbox in letterboxes]))
            # Soft-NMS has run within each tile. Here it would only lower the duplicates that overlapping tiles give.
            # A head that needs no NMS gives those duplicates too.
            method = "standard" if self.nms_config.method in ("soft", "none") else self.nms_config.method
            nms_config = dataclasses.replace(self.nms_config, max_detections=self.image_limit, method=method)
            return suppress(joined, nms_config)


def _batches(items: Iterable[_BatchItem[Tag]], limit: int) -> Iterator[list[_BatchItem[Tag]]]:
    for _, same_shape in groupby(items, lambda item: item.letterbox.padded):
        while batch := list(islice(same_shape, limit)):
            yield batch


def _in_source(found: Detections, letterbox: Letterbox) -> Detections:
    """Map detections from the network's input to the original image."""
    boxes = letterbox.to_source(found.boxes)
    is_in_image = areas(boxes) > 0  # a box that lay wholly in the padding is clipped to nothing
    return Detections(boxes, found.scores, found.classes)[is_in_image]
