"""Test-time augmentation: more candidates, from the same inputs flipped and at other scales."""

from collections.abc import Callable, Iterator

import numpy as np

from ioulab.imaging.images import Pixels, resize
from ioulab.imaging.letterbox import InputGeometry
from ioulab.utils.boxes import Candidates

VIEWS = ((1.25, True), (0.8, False))  # zoom, and whether mirrored


def other_views(pixels: Pixels, stride: int, run: Callable[[Pixels], list[Candidates]]) -> Iterator[list[Candidates]]:
    """Yield each image's candidates for each view, in the coordinates of the (batch, height, width, 3) `pixels`."""
    height, width = pixels.shape[1:3]
    for zoom, mirrored in VIEWS:
        geometry = InputGeometry((round(width * zoom), round(height * zoom)))
        (letterbox,) = geometry.letterboxes((width, height), stride)
        images = (np.ascontiguousarray(image[:, ::-1]) if mirrored else image for image in pixels)
        candidates = run(np.stack([letterbox.apply(resize(image, letterbox.resized)) for image in images]))
        restored = []
        for found in candidates:
            boxes = letterbox.to_source(found.boxes).astype(np.float32)
            if mirrored:
                boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
            restored.append(Candidates(boxes, found.scores))
        yield restored
