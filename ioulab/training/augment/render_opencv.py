"""Painting an augmentation plan with OpenCV. Each image is warped straight into the sample, with no mosaic canvas."""

from collections.abc import Sequence

import cv2
import numpy as np

from ioulab.datasets.image_cache import ImageCache
from ioulab.imaging.images import GREY, Pixels, size_of
from ioulab.training.augment.plan import AugmentPlan, Patch, shift
from ioulab.utils.boxes import clip, transform, whole_pixels

HUE_RANGE = 180  # OpenCV's, in 8 bits
LEVELS = np.arange(256)


def render_batch(plans: Sequence[AugmentPlan], images: ImageCache) -> Pixels:
    """(batch, height, width, 3)."""
    samples = np.empty((len(plans), plans[0].size[1], plans[0].size[0], 3), np.uint8)
    for plan, sample in zip(plans, samples, strict=True):
        _render(plan, images, sample)
    return samples


def _render(plan: AugmentPlan, images: ImageCache, sample: Pixels) -> None:
    _paint(plan.layers[0], images, sample)
    for layer in plan.layers[1:]:
        _paint(layer, images, other := np.empty_like(sample))
        cv2.addWeighted(sample, plan.blend, other, 1 - plan.blend, 0, dst=sample)
    if plan.colour_gains != (1, 1, 1):
        table = (LEVELS[:, None] * plan.colour_gains).round()
        table[:, 0] %= HUE_RANGE
        hsv = cv2.LUT(cv2.cvtColor(sample, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(np.uint8)[None])
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, dst=sample)


def _paint(patches: Sequence[Patch], images: ImageCache, sample: Pixels) -> None:
    sample[:] = GREY
    for patch in patches:
        reach = clip(transform(np.array([patch.crop], float), patch.matrix), size_of(sample))[0]
        left, top, right, bottom = whole_pixels(reach).tolist()
        if right > left and bottom > top:
            x1, y1, x2, y2 = patch.crop
            # OpenCV puts a pixel's centre at whole coordinates.
            matrix = shift(-left - 0.5, -top - 0.5) @ patch.matrix @ shift(x1 + 0.5, y1 + 0.5)
            source, area = images[patch.image][y1:y2, x1:x2], sample[top:bottom, left:right]
            if matrix[2, :2].any():
                cv2.warpPerspective(source, matrix, size_of(area), area, borderMode=cv2.BORDER_TRANSPARENT)
            else:
                cv2.warpAffine(source, matrix[:2], size_of(area), area, borderMode=cv2.BORDER_TRANSPARENT)
