"""Augmentation as a plan: which images go where. Boxes follow from the plan alone, and a renderer paints the pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ioulab.config.hyp import AugmentSettings
from ioulab.datasets.records import Record
from ioulab.utils import boxes as box_ops
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Floats, Size

# What is left of a box must be this much to stay a target.
LEAST_SIDE, LEAST_SHARE, MOST_ELONGATION = 2, 0.1, 100
MIXUP_CONCENTRATION = 32  # of the beta distribution, so that a blend is near half and half


@dataclass(frozen=True)
class Patch:
    """Part of one image, and its place in the sample. Coordinates are continuous: a pixel's centre is at +0.5."""

    image: int
    crop: tuple[int, int, int, int]  # xyxy in the resized image
    matrix: Floats  # 3 x 3, from the resized image to the sample


@dataclass(frozen=True)
class AugmentPlan:
    size: Size
    layers: tuple[tuple[Patch, ...], ...]  # two under mixup
    blend: float  # the first layer's weight
    colour_gains: tuple[float, float, float]  # hue, saturation, value


class Augmenter:
    def __init__(self, records: Sequence[Record], sizes: Sequence[Size], image_size: int, settings: AugmentSettings):
        """`sizes` are the images' once resized to `image_size`."""
        self.sizes, self.image_size, self.settings = sizes, image_size, settings
        self.records = records

    def plan(self, image: int, size: Size, zoom: float, mosaics: bool, random: np.random.Generator) -> AugmentPlan:
        """A sample of `size`, in which everything is `zoom` times as large as at the run's image size."""
        settings = self.settings
        layouts, blend = [[self._alone(image, random)]], 1.0
        if mosaics and random.random() < settings.mosaic:
            layouts = [self._mosaic(image, random)]
            if random.random() < settings.mixup:
                layouts.append(self._mosaic(int(random.integers(len(self.sizes))), random))
                blend = random.beta(MIXUP_CONCENTRATION, MIXUP_CONCENTRATION)
        layers = []
        for layout in layouts:
            view = self._view(size, zoom, random)
            layers.append(tuple(Patch(patch.image, patch.crop, view @ patch.matrix) for patch in layout))
        hue, saturation, value = 1 + random.uniform(-1, 1, 3) * (settings.hsv_h, settings.hsv_s, settings.hsv_v)
        return AugmentPlan(size, tuple(layers), blend, (hue, saturation, value))

    def _window(self, image: int, random: np.random.Generator) -> tuple[int, int, int, int]:
        """Left, top, width and height of what a sample takes: all of the image, or under --tile a random part."""
        (width, height), side = self.sizes[image], self.image_size
        if max(width, height) <= side:
            return 0, 0, width, height
        # Drawn past the edges and pushed back, so that the borders are seen about as often as the middle.
        spare = np.maximum((width - side, height - side), 0)
        left, top = random.integers(-side // 2, spare + side // 2).clip(0, spare).tolist()
        return left, top, min(width, side), min(height, side)

    def _alone(self, image: int, random: np.random.Generator) -> Patch:
        x, y, width, height = self._window(image, random)
        return Patch(image, (x, y, x + width, y + height), shift(-x - width // 2, -y - height // 2))

    def _mosaic(self, image: int, random: np.random.Generator) -> list[Patch]:
        """Four images that meet at a random point of a canvas twice the image size, which is centred on the origin."""
        reach = self.image_size
        meet_x, meet_y = random.integers(-reach // 2, reach // 2, 2).tolist()
        patches = []
        for quadrant, one in enumerate(random.permutation([image, *random.integers(len(self.sizes), size=3)]).tolist()):
            x, y, width, height = self._window(one, random)
            left, top = meet_x - (0 if quadrant % 2 else width), meet_y - (0 if quadrant // 2 else height)
            low = x + max(-reach - left, 0), y + max(-reach - top, 0)
            high = x + min(reach - left, width), y + min(reach - top, height)
            patches.append(Patch(one, (*low, *high), shift(left - x, top - y)))
        return patches

    def _view(self, size: Size, zoom: float, random: np.random.Generator) -> Floats:
        """From a layout around the origin to the sample: perspective, turn and zoom, shear, flips, shift."""
        settings = self.settings
        tilt_x, tilt_y, turn, grow, shear_x, shear_y, move_x, move_y = random.uniform(-1, 1, 8).tolist()
        tilt = np.array([[1, 0, 0], [0, 1, 0], [tilt_x, tilt_y, 1]])
        # At most so steep that the horizon stays beyond the canvas's corners.
        tilt[2, :2] *= min(settings.perspective, 0.4 / self.image_size)
        angle, gain = math.radians(turn * settings.degrees), zoom * (1 + grow * settings.scale)
        cosine, sine = gain * math.cos(angle), gain * math.sin(angle)
        spin = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
        slant_x, slant_y = (math.tan(math.radians(share * settings.shear)) for share in (shear_x, shear_y))
        shear = np.array([[1, slant_x, 0], [slant_y, 1, 0], [0, 0, 1]])
        flip = np.diag([*np.where(random.random(2) < (settings.fliplr, settings.flipud), -1, 1), 1])
        move = shift((0.5 + move_x * settings.translate) * size[0], (0.5 + move_y * settings.translate) * size[1])
        return np.asarray(move @ flip @ shear @ spin @ tilt)

    def targets(self, plans: Sequence[AugmentPlan]) -> Targets:
        """The objects of a batch of plans of one size."""
        patches = [(sample, patch) for sample, plan in enumerate(plans) for layer in plan.layers for patch in layer]
        boxes, classes = zip(
            *(self.records[patch.image].objects(self.sizes[patch.image]) for _, patch in patches), strict=True
        )
        owners = np.repeat(np.arange(len(patches)), [len(of_patch) for of_patch in classes])
        whole = np.concatenate(boxes)
        cropped = box_ops.intersection(whole, np.array([patch.crop for _, patch in patches], float)[owners])
        moved = box_ops.transform(cropped, np.array([patch.matrix for _, patch in patches])[owners])
        visible = box_ops.clip(moved, plans[0].size)
        shorter, longer = np.sort(box_ops.sizes(visible), axis=1).T
        kept = (shorter > LEAST_SIDE) & (longer < MOST_ELONGATION * shorter)
        for part, of in ((cropped, whole), (visible, moved)):
            kept &= box_ops.areas(part) > LEAST_SHARE * box_ops.areas(of)
        samples = np.array([sample for sample, _ in patches])[owners]
        return Targets(samples[kept], np.concatenate(classes)[kept], visible[kept].astype(np.float32))


def shift(x: float, y: float) -> Floats:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)
