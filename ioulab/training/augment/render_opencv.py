"""Painting an augmentation plan with OpenCV. Each image is warped straight into the sample, with no mosaic canvas."""

from collections.abc import Sequence

import cv2
import numpy as np

from ioulab.datasets.image_cache import ImageCache
from ioulab.imaging.images import Pixels, size_of
from ioulab.imaging.pixel_values import GREY
from ioulab.training.augment.plan import AugmentPlan, Scene, translation
from ioulab.utils.boxes import clip, transform, whole_pixels

HUE_RANGE = 180  # OpenCV's, in 8 bits
BYTE_VALUES = np.arange(256)


def render_batch(plans: Sequence[AugmentPlan], images: ImageCache) -> Pixels:
    """Paint plans of one size as (batch, height, width, 3) uint8."""
    width, height = plans[0].size
    samples = np.empty((len(plans), height, width, 3), np.uint8)
    for plan, sample in zip(plans, samples, strict=True):
        _render(plan, images, sample)
    return samples


def _render(plan: AugmentPlan, images: ImageCache, sample: Pixels) -> None:
    _paint(plan.scenes[0], images, sample)
    if len(plan.scenes) > 1:
        other = np.empty_like(sample)
        _paint(plan.scenes[1], images, other)
        cv2.addWeighted(sample, plan.blend, other, 1 - plan.blend, 0, dst=sample)
    if plan.colour_gains != (1, 1, 1):
        _hsv_jitter(sample, plan.colour_gains)


def _hsv_jitter(sample: Pixels, gains: tuple[float, float, float]) -> None:
    """Multiply the sample's hue, saturation and value by the gains, in place."""
    table = (BYTE_VALUES[:, None] * gains).round()
    table[:, 0] %= HUE_RANGE
    hsv = cv2.LUT(cv2.cvtColor(sample, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(np.uint8)[None])
    cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, dst=sample)


def _paint(scene: Scene, images: ImageCache, sample: Pixels) -> None:
    """Warp each patch into the region of the sample that it covers. The rest is grey."""
    sample[:] = GREY
    for patch in scene:
        covered = clip(transform(np.array([patch.crop], float), patch.matrix), size_of(sample))[0]
        left, top, right, bottom = whole_pixels(covered).tolist()
        if right <= left or bottom <= top:
            continue
        x1, y1, x2, y2 = patch.crop
        source = images[patch.image][y1:y2, x1:x2]
        region = sample[top:bottom, left:right]
        # OpenCV puts a pixel's centre at whole coordinates.
        matrix = translation(-left - 0.5, -top - 0.5) @ patch.matrix @ translation(x1 + 0.5, y1 + 0.5)
        if matrix[2, :2].any():
            cv2.warpPerspective(source, matrix, size_of(region), region, borderMode=cv2.BORDER_TRANSPARENT)
        else:
            cv2.warpAffine(source, matrix[:2], size_of(region), region, borderMode=cv2.BORDER_TRANSPARENT)
