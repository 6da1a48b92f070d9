"""Training batches. Each depends on the seed, the epoch and its place alone: not on workers, the cache or the loss."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ioulab.concurrency import prefetch
from ioulab.datasets.store import ImageStore
from ioulab.framing import round_up
from ioulab.hyp import AugmentSettings
from ioulab.images import Pixels
from ioulab.training.plan import Planner
from ioulab.training.render import render
from ioulab.training.settings import MULTI_SCALE, RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Ints, Size

ORDER, SAMPLE = range(2)  # independent random streams
GROWTH = (0.3, 0.8)  # the shares of the run between which the image size grows


class Batch(NamedTuple):
    pixels: Pixels  # (batch, height, width, 3)
    targets: Targets

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[1]


class Slate(NamedTuple):
    """What one batch is made from."""

    step: int  # within the epoch
    members: Ints
    size: Size
    zoom: float  # against the run's image size


class Batches:
    def __init__(self, images: ImageStore, augment: AugmentSettings, run: RunSettings, stride: int) -> None:
        self.images, self.augment, self.run, self.stride = images, augment, run, stride
        self.planner = Planner(images.records, images.sizes, run.imgsz, augment)
        # Under --tile an image is sampled once for each tile's worth of its area.
        repeats = np.maximum(np.prod(np.maximum(images.sizes, run.imgsz), axis=1) / run.imgsz**2, 1).round().astype(int)
        self.samples = np.repeat(np.arange(len(images)), repeats)
        self.mosaic_epochs = 0 if run.rect else run.epochs - round(augment.plain_finish * run.epochs)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.run.batch_size)

    def of_epoch(self, epoch: int) -> Iterator[Batch]:
        return prefetch(partial(self._build, epoch), self._slates(epoch), self.run.workers)

    def _random(self, stream: int, epoch: int, place: int = 0) -> np.random.Generator:
        return np.random.default_rng((self.run.seed, stream, epoch, place))

    def _slates(self, epoch: int) -> Iterator[Slate]:
        run, random, sizes = self.run, self._random(ORDER, epoch), np.minimum(self.images.sizes, self.run.imgsz)
        # The last batch is filled up from the first: a step on one or two images would be mostly noise.
        order = np.resize(random.permutation(self.samples), len(self) * run.batch_size)
        if run.rect:
            order = order[np.argsort(sizes[order, 0] / sizes[order, 1], kind="stable")]
        for step, members in enumerate(random.permutation(order.reshape(len(self), run.batch_size))):
            share = self._grown((epoch + step / len(self)) / run.epochs)
            share *= random.uniform(*MULTI_SCALE) if run.multi_scale else 1
            side = min(max(round(share * run.imgsz / self.stride), 2) * self.stride, 2 * run.imgsz)
            frame = sizes[members].max(axis=0).tolist() if run.rect else (run.imgsz, run.imgsz)
            width, height = (round_up(length * side // run.imgsz or 1, self.stride) for length in frame)
            yield Slate(step, members, (width, height), side / run.imgsz)

    def _grown(self, done: float) -> float:
        """The share of the image size once `done` of the run is over."""
        return float(np.interp(done, GROWTH, (self.augment.start_size, 1)))

    def _build(self, epoch: int, slate: Slate) -> Batch:
        pixels, objects = np.empty((len(slate.members), slate.size[1], slate.size[0], 3), np.uint8), []
        for place, (image, sample) in enumerate(zip(slate.members.tolist(), pixels, strict=True)):
            random = self._random(SAMPLE, epoch, slate.step * len(pixels) + place)
            plan = self.planner.plan(image, slate.size, slate.zoom, epoch < self.mosaic_epochs, random)
            render(plan, self.images, sample)
            objects.append(self.planner.objects(plan))
        return Batch(pixels, Targets.stack([classes for _, classes in objects], [boxes for boxes, _ in objects]))
