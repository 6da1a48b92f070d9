"""Test-time augmentation: more candidates, from the same inputs flipped and at other scales."""

from collections.abc import Callable, Iterator

import numpy as np

from ioulab.framing import Framing
from ioulab.images import Pixels, resize
from ioulab.utils.boxes import Floats, from_cxcywh, to_cxcywh

VIEWS = ((1.25, True), (0.8, False))  # zoom, and whether mirrored


def other_views(pixels: Pixels, stride: int, run: Callable[[Pixels], list[Floats]]) -> Iterator[list[Floats]]:
    """For each view, each image's candidates in the coordinates of `pixels`, which is (batch, height, width, 3)."""
    height, width = pixels.shape[1:3]
    for zoom, mirrored in VIEWS:
        (view,) = Framing((round(width * zoom), round(height * zoom))).views((width, height), stride)
        images = (np.ascontiguousarray(image[:, ::-1]) if mirrored else image for image in pixels)
        candidates = run(np.stack([view.apply(resize(image, view.resized)) for image in images]))
        for rows in candidates:
            rows[:, :4] = to_cxcywh(view.to_source(from_cxcywh(rows[:, :4])))
            if mirrored:
                rows[:, 0] = width - rows[:, 0]
        yield candidates
