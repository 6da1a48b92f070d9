"""Training batches. Each depends on the seed, the epoch and its place alone: not on workers, the cache or the loss."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ioulab.concurrency import prefetch
from ioulab.datasets.store import ImageStore
from ioulab.hyp import AugmentSettings
from ioulab.images import Pixels
from ioulab.training.plan import Planner
from ioulab.training.render import render
from ioulab.training.settings import RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Ints, Size

ORDER, SAMPLE = range(2)  # independent random streams


class Batch(NamedTuple):
    pixels: Pixels  # (batch, height, width, 3)
    targets: Targets

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[1]


class Batches:
    def __init__(self, images: ImageStore, augment: AugmentSettings, run: RunSettings) -> None:
        self.images, self.run = images, run
        self.planner = Planner(images.records, images.sizes, run.imgsz, augment)
        self.mosaic_epochs = run.epochs - round(augment.plain_finish * run.epochs)

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.run.batch_size)

    def of_epoch(self, epoch: int) -> Iterator[Batch]:
        order = self._random(ORDER, epoch).permutation(len(self.images))
        # The last batch is filled up from the first: a step on one or two images would be mostly noise.
        groups = np.resize(order, (len(self), self.run.batch_size))
        return prefetch(partial(self._build, epoch), enumerate(groups), self.run.workers)

    def _random(self, stream: int, epoch: int, place: int = 0) -> np.random.Generator:
        return np.random.default_rng((self.run.seed, stream, epoch, place))

    def _build(self, epoch: int, numbered: tuple[int, Ints]) -> Batch:
        step, members = numbered
        size = (self.run.imgsz, self.run.imgsz)
        pixels, objects = np.empty((len(members), size[1], size[0], 3), np.uint8), []
        for place, (image, sample) in enumerate(zip(members.tolist(), pixels, strict=True), step * len(members)):
            plan = self.planner.plan(image, size, 1.0, epoch < self.mosaic_epochs, self._random(SAMPLE, epoch, place))
            render(plan, self.images, sample)
            objects.append(self.planner.objects(plan))
        return Batch(pixels, Targets.stack([classes for _, classes in objects], [boxes for boxes, _ in objects]))
