"""Training batches. Each depends on the seed, the epoch and its place alone: not on the workers or the loss."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ioulab.concurrency import prefetch
from ioulab.datasets.store import ImageStore
from ioulab.framing import round_up
from ioulab.hyp import AugmentSettings
from ioulab.training.device_render import DeviceRenderer
from ioulab.training.plan import Plan, Planner
from ioulab.training.ranks import ALONE, Ranks
from ioulab.training.render import render_batch
from ioulab.training.settings import MULTI_SCALE, RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Ints, Size

ORDER, SAMPLE = range(2)  # independent random streams


class Batch(NamedTuple):
    pixels: Tensor  # (batch, height, width, 3) uint8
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
        self.images, self.run, self.stride = images, run, stride
        self.planner = Planner(images.records, images.sizes, run.imgsz, augment)
        # Under --tile an image is sampled once for each tile's worth of its area.
        repeats = np.maximum(np.prod(np.maximum(images.sizes, run.imgsz), axis=1) / run.imgsz**2, 1).round().astype(int)
        self.samples = np.repeat(np.arange(len(images)), repeats)
        self.mosaic_epochs = 0 if run.rect else run.epochs - round(augment.plain_finish * run.epochs)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.run.batch_size)

    def of_epoch(self, epoch: int, ranks: Ranks = ALONE) -> Iterator[Batch]:
        """Of each batch, this rank's share: together the ranks see just what one process would."""
        planned = (self._plans(epoch, slate, ranks) for slate in self._slates(epoch))
        if self.run.cache == "device":
            return (Batch(self.device_renderer(plans), self.planner.targets(plans)) for plans in planned)
        return prefetch(self._render, planned, self.run.workers)

    def targets_of_epoch(self, epoch: int) -> Iterator[tuple[Targets, Size]]:
        """Yield each batch's objects and input size, without painting any pixels."""
        for slate in self._slates(epoch):
            yield self.planner.targets(self._plans(epoch, slate, ALONE)), slate.size

    @cached_property
    def device_renderer(self) -> DeviceRenderer:
        return DeviceRenderer(self.images, torch.device(self.run.device))

    def _render(self, plans: list[Plan]) -> Batch:
        pixels = torch.from_numpy(render_batch(plans, self.images))
        if self.run.device.startswith("cuda"):
            with torch.cuda.device(self.run.device):  # or a new thread would open the first card too
                pixels = pixels.pin_memory()
        return Batch(pixels, self.planner.targets(plans))

    def _random(self, stream: int, epoch: int, place: int = 0) -> np.random.Generator:
        return np.random.default_rng((self.run.seed, stream, epoch, place))

    def _slates(self, epoch: int) -> Iterator[Slate]:
        run, random, sizes = self.run, self._random(ORDER, epoch), np.minimum(self.images.sizes, self.run.imgsz)
        # The last batch is filled up from the first: a step on one or two images would be mostly noise.
        order = np.resize(random.permutation(self.samples), len(self) * run.batch_size)
        if run.rect:
            order = order[np.argsort(sizes[order, 0] / sizes[order, 1], kind="stable")]
        for step, members in enumerate(random.permutation(order.reshape(len(self), run.batch_size))):
            side = run.imgsz
            if run.multi_scale:
                side = max(round(random.uniform(*MULTI_SCALE) * side / self.stride), 2) * self.stride
            frame = sizes[members].max(axis=0).tolist() if run.rect else (run.imgsz, run.imgsz)
            width, height = (round_up(length * side // run.imgsz or 1, self.stride) for length in frame)
            yield Slate(step, members, (width, height), side / run.imgsz)

    def _plans(self, epoch: int, slate: Slate, ranks: Ranks) -> list[Plan]:
        members, mosaics = slate.members.tolist(), epoch < self.mosaic_epochs
        randoms = {
            place: self._random(SAMPLE, epoch, slate.step * len(members) + place) for place in ranks.share(len(members))
        }
        return [
            self.planner.plan(members[place], slate.size, slate.zoom, mosaics, random)
            for place, random in randoms.items()
        ]
