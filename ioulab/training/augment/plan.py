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

# A box stays a target only if what is left of it passes these three limits.
LEAST_SIDE = 2  # pixels
LEAST_AREA_SHARE = 0.1  # of its area before a crop
MOST_ASPECT_RATIO = 100
MIXUP_CONCENTRATION = 32  # of the beta distribution, so that a blend is near half and half


@dataclass(frozen=True)
class Patch:
    """A part of one image, and where it goes in the sample. Coordinates are continuous: a pixel's centre is at +0.5."""

    image: int  # its index in the split
    crop: tuple[int, int, int, int]  # xyxy in the resized image
    matrix: Floats  # 3 x 3, from the resized image to the sample


Scene = tuple[Patch, ...]  # one image, or the four of a mosaic


@dataclass(frozen=True)
class AugmentPlan:
    """All the random choices of one training sample."""

    size: Size
    scenes: tuple[Scene, ...]  # one, or two under mixup
    blend: float  # the first scene's weight
    colour_gains: tuple[float, float, float]  # hue, saturation, value


class Augmenter:
    """Draws the plans of training samples, and computes their targets. It reads no pixels."""

    def __init__(self, records: Sequence[Record], sizes: Sequence[Size], image_size: int, settings: AugmentSettings):
        """`sizes` are those of the images after they are resized for `image_size`."""
        self.records = records
        self.sizes = sizes
        self.image_size = image_size
        self.settings = settings

    def plan(self, image: int, size: Size, zoom: float, uses_mosaic: bool, rng: np.random.Generator) -> AugmentPlan:
        """Plan a sample of `size`, in which everything is `zoom` times as large as at the run's image size."""
        settings = self.settings
        scenes = [self._single_image(image, rng)]
        blend = 1.0
        if uses_mosaic and rng.random() < settings.mosaic:
            scenes = [self._mosaic(image, rng)]
            if rng.random() < settings.mixup:
                other_image = int(rng.integers(len(self.sizes)))
                scenes.append(self._mosaic(other_image, rng))
                blend = rng.beta(MIXUP_CONCENTRATION, MIXUP_CONCENTRATION)
        warped = []
        for scene in scenes:
            warp = self._random_warp(size, zoom, rng)
            warped.append(tuple(Patch(patch.image, patch.crop, warp @ patch.matrix) for patch in scene))
        hue, saturation, value = 1 + rng.uniform(-1, 1, 3) * (settings.hsv_h, settings.hsv_s, settings.hsv_v)
        return AugmentPlan(size, tuple(warped), blend, (hue, saturation, value))

    def targets(self, plans: Sequence[AugmentPlan]) -> Targets:
        """Return the objects and the ignored regions that a batch of plans shows. The plans have one size."""
        patches: list[Patch] = []
        samples = []  # the index in the batch of each patch's plan
        for sample, plan in enumerate(plans):
            for scene in plan.scenes:
                patches += scene
                samples += [sample] * len(scene)
        records = [self.records[patch.image] for patch in patches]
        patch_of_box = np.repeat(np.arange(len(patches)), [len(record.boxes) for record in records])
        classes = np.concatenate([record.classes for record in records])
        is_ignored = np.concatenate([record.ignored for record in records])

        zooms = np.divide([self.sizes[patch.image] for patch in patches], [record.size for record in records])
        whole = np.concatenate([record.boxes for record in records]) * np.tile(zooms, 2)[patch_of_box]
        cropped = box_ops.intersection(whole, np.array([patch.crop for patch in patches], float)[patch_of_box])
        warped = box_ops.transform(cropped, np.array([patch.matrix for patch in patches])[patch_of_box])
        visible = box_ops.clip(warped, plans[0].size)

        shorter, longer = np.sort(box_ops.sizes(visible), axis=1).T
        kept = (shorter > LEAST_SIDE) & (longer < MOST_ASPECT_RATIO * shorter)
        kept &= box_ops.areas(cropped) > LEAST_AREA_SHARE * box_ops.areas(whole)
        kept &= box_ops.areas(visible) > LEAST_AREA_SHARE * box_ops.areas(warped)
        is_shown = (box_ops.areas(cropped) > 0) & (shorter > 0)  # any part of a crowd may hold a whole object
        sample_of_box = np.array(samples)[patch_of_box]
        return Targets.select(sample_of_box, classes, visible, kept & ~is_ignored, is_shown & is_ignored)

    def _window(self, image: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """Return the left, top, width and height of the whole image, or under --tile of a random part."""
        width, height = self.sizes[image]
        side = self.image_size
        if max(width, height) <= side:
            return 0, 0, width, height
        # The corner is drawn past the edges and pushed back, so that borders are seen about as often as the middle.
        spare = np.maximum((width - side, height - side), 0)
        left, top = rng.integers(-side // 2, spare + side // 2).clip(0, spare).tolist()
        return left, top, min(width, side), min(height, side)

    def _single_image(self, image: int, rng: np.random.Generator) -> Scene:
        """Centre one image on the origin."""
        x, y, width, height = self._window(image, rng)
        crop = (x, y, x + width, y + height)
        return (Patch(image, crop, translation(-x - width // 2, -y - height // 2)),)

    def _mosaic(self, image: int, rng: np.random.Generator) -> Scene:
        """Lay four images around a random point of a canvas. It is twice the image size, and centred on the origin."""
        edge = self.image_size  # the canvas runs from -edge to edge
        meet_x, meet_y = rng.integers(-edge // 2, edge // 2, 2).tolist()
        others = rng.integers(len(self.sizes), size=3)
        patches = []
        for quadrant, quadrant_image in enumerate(rng.permutation([image, *others]).tolist()):
            x, y, width, height = self._window(quadrant_image, rng)
            is_below, is_right = divmod(quadrant, 2)
            left = meet_x if is_right else meet_x - width
            top = meet_y if is_below else meet_y - height
            crop = (  # what of the window lies on the canvas
                x + max(-edge - left, 0),
                y + max(-edge - top, 0),
                x + min(edge - left, width),
                y + min(edge - top, height),
            )
            patches.append(Patch(quadrant_image, crop, translation(left - x, top - y)))
        return tuple(patches)

    def _random_warp(self, size: Size, zoom: float, rng: np.random.Generator) -> Floats:
        """Return a matrix from a scene to the sample: perspective, rotation and scale, shear, flips and translation."""
        settings = self.settings
        tilt_x, tilt_y, turn, grow, shear_x, shear_y, move_x, move_y = rng.uniform(-1, 1, 8).tolist()

        steepest = min(settings.perspective, 0.4 / self.image_size)  # keeps the horizon beyond the canvas's corners
        perspective = np.array([[1, 0, 0], [0, 1, 0], [tilt_x * steepest, tilt_y * steepest, 1]])

        angle = math.radians(turn * settings.degrees)
        scale = zoom * (1 + grow * settings.scale)
        cosine = scale * math.cos(angle)
        sine = scale * math.sin(angle)
        rotation = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])

        slope_x = math.tan(math.radians(shear_x * settings.shear))
        slope_y = math.tan(math.radians(shear_y * settings.shear))
        shear = np.array([[1, slope_x, 0], [slope_y, 1, 0], [0, 0, 1]])

        sign_x, sign_y = np.where(rng.random(2) < (settings.fliplr, settings.flipud), -1, 1)
        flip = np.diag([sign_x, sign_y, 1])

        width, height = size
        centre_x = (0.5 + move_x * settings.translate) * width
        centre_y = (0.5 + move_y * settings.translate) * height
        return np.asarray(translation(centre_x, centre_y) @ flip @ shear @ rotation @ perspective)


def translation(x: float, y: float) -> Floats:
    """Return the 3 x 3 matrix that moves a point by x and y."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)
