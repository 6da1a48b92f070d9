"""The training data loader. A sample depends on the seed, the epoch and its index alone, and never on the workers."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ioulab.config.hyp import AugmentSettings
from ioulab.datasets.image_cache import ImageCache
from ioulab.imaging.letterbox import round_up
from ioulab.system.concurrency import prefetch
from ioulab.training.augment.plan import Augmenter, AugmentPlan
from ioulab.training.augment.render_opencv import render_batch
from ioulab.training.augment.render_torch import DeviceRenderer
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.spec import MULTI_SCALE, RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Ints, Size

# Independent random streams.
SHUFFLING = 0
AUGMENTATION = 1


class Batch(NamedTuple):
    """Augmented images with their objects."""

    pixels: Tensor  # (batch, height, width, 3) uint8
    targets: Targets

    @property
    def size(self) -> Size:
        """Return the images' width and height."""
        return self.pixels.shape[2], self.pixels.shape[1]


class BatchSpec(NamedTuple):
    """What one batch is made from."""

    step: int  # within the epoch
    images: Ints
    size: Size
    zoom: float  # against the run's image size


class TrainLoader:
    """Shuffles the images into batches, plans each sample's augmentation, and has a renderer paint it."""

    def __init__(self, images: ImageCache, augment: AugmentSettings, settings: RunSettings, stride: int) -> None:
        self.images = images
        self.settings = settings
        self.stride = stride
        self.augmenter = Augmenter(images.records, images.sizes, settings.imgsz, augment)
        # Under --tile an image is sampled once for each tile's worth of its area.
        tiles = np.prod(np.maximum(images.sizes, settings.imgsz), axis=1) / settings.imgsz**2
        self.samples = np.repeat(np.arange(len(images)), np.maximum(tiles, 1).round().astype(int))
        self.mosaic_epochs = 0 if settings.rect else settings.epochs - round(augment.plain_finish * settings.epochs)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.settings.batch_size)

    def batches(self, epoch: int, dist: DistContext = SINGLE_PROCESS) -> Iterator[Batch]:
        """Yield this rank's shard of each batch. Together the ranks see just what one process would."""
        planned = (self._plans(epoch, batch_spec, dist) for batch_spec in self._batch_specs(epoch))
        if self.settings.cache == "device":
            return (Batch(self.device_renderer(plans), self.augmenter.targets(plans)) for plans in planned)
        return prefetch(self._render_with_opencv, planned, self.settings.workers)

    def targets_of_epoch(self, epoch: int) -> Iterator[tuple[Targets, Size]]:
        """Yield each batch's objects and input size, without painting any pixels."""
        for batch_spec in self._batch_specs(epoch):
            yield self.augmenter.targets(self._plans(epoch, batch_spec, SINGLE_PROCESS)), batch_spec.size

    @cached_property
    def device_renderer(self) -> DeviceRenderer:
        """Return the torch renderer. It takes all the images to the device when it is first needed."""
        return DeviceRenderer(self.images, torch.device(self.settings.device))

    def compile_renderer(self, enabled: bool) -> None:
        """Turn torch.compile on or off for the torch renderer, if this loader uses it."""
        if self.settings.cache == "device":
            self.device_renderer.compile(enabled)

    def _render_with_opencv(self, plans: list[AugmentPlan]) -> Batch:
        pixels = torch.from_numpy(render_batch(plans, self.images))
        if self.settings.device.startswith("cuda"):
            with torch.cuda.device(self.settings.device):  # or a new thread would open the first GPU too
                pixels = pixels.pin_memory()
        return Batch(pixels, self.augmenter.targets(plans))

    def _rng(self, stream: int, epoch: int, index: int = 0) -> np.random.Generator:
        return np.random.default_rng((self.settings.seed, stream, epoch, index))

    def _batch_specs(self, epoch: int) -> Iterator[BatchSpec]:
        settings = self.settings
        rng = self._rng(SHUFFLING, epoch)
        sizes = np.minimum(self.images.sizes, settings.imgsz)
        # The last batch is filled up from the first: a step on one or two images would be mostly noise.
        order = np.resize(rng.permutation(self.samples), len(self) * settings.batch_size)
        if settings.rect:
            order = order[np.argsort(sizes[order, 0] / sizes[order, 1], kind="stable")]
        for step, images in enumerate(rng.permutation(order.reshape(len(self), settings.batch_size))):
            side = settings.imgsz
            if settings.multi_scale:
                side = max(round(rng.uniform(*MULTI_SCALE) * side / self.stride), 2) * self.stride
            frame = sizes[images].max(axis=0).tolist() if settings.rect else (settings.imgsz, settings.imgsz)
            width, height = (round_up(max(length * side // settings.imgsz, 1), self.stride) for length in frame)
            yield BatchSpec(step, images, (width, height), side / settings.imgsz)

    def _plans(self, epoch: int, batch_spec: BatchSpec, dist: DistContext) -> list[AugmentPlan]:
        images = batch_spec.images.tolist()
        uses_mosaic = epoch < self.mosaic_epochs
        plans = []
        for index in dist.shard(len(images)):
            rng = self._rng(AUGMENTATION, epoch, batch_spec.step * len(images) + index)
            plans.append(self.augmenter.plan(images[index], batch_spec.size, batch_spec.zoom, uses_mosaic, rng))
        return plans
