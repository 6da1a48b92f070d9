"""Scoring a model on shifted and mirrored copies of the images, which are called views.

Much of the difference between two seeds is luck in where each object falls on the grid. The mean over views has less.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ioulab.imaging.images import Pixels
from ioulab.imaging.letterbox import Letterbox
from ioulab.inference.predictor import Predictor, PreparedImage
from ioulab.utils.boxes import Detections, Size


@dataclass(frozen=True)
class View:
    """Says how an image is moved within the network's input."""

    shift: tuple[int, int]  # right and down, in the input's pixels
    mirrored: bool = False


# Each set covers cells of 8 and 16 pixels evenly. Stored scores are averaged with new ones, so these must not change.
SHIFTED_VIEWS = (View((0, 0)), View((6, 10)), View((12, 4)), View((10, 14)))
MIRRORED_VIEWS = (View((3, 7), True), View((9, 1), True), View((15, 11), True), View((5, 13), True))


@dataclass
class ViewPredictor(Predictor):
    """Detects on one view of each image, and gives the boxes in the original image."""

    view: View = View((0, 0))

    @classmethod
    def of(cls, predictor: Predictor, view: View) -> ViewPredictor:
        """Return a predictor with the same model and thresholds, for that view."""
        fields = {field.name: getattr(predictor, field.name) for field in dataclasses.fields(predictor)}
        return cls(**fields, view=view)

    def letterboxes(self, source: Size) -> list[Letterbox]:
        """Return the usual letterboxes, shifted. They are one stride larger, so that nothing is pushed out."""
        stride = self.backend.stride
        right, down = (shift % stride for shift in self.view.shift)
        return [
            dataclasses.replace(
                letterbox,
                padded=(letterbox.padded[0] + stride, letterbox.padded[1] + stride),
                offset=(letterbox.offset[0] + right, letterbox.offset[1] + down),
            )
            for letterbox in super().letterboxes(source)
        ]

    def prepare(self, pixels: Pixels, source: Size) -> PreparedImage:
        """Resize an image, and mirror it if the view is mirrored."""
        return super().prepare(np.ascontiguousarray(pixels[:, ::-1]) if self.view.mirrored else pixels, source)

    def _whole_image(self, found: list[Detections], letterboxes: list[Letterbox]) -> Detections:
        detections = super()._whole_image(found, letterboxes)
        if not self.view.mirrored:
            return detections
        boxes = detections.boxes.copy()
        boxes[:, [0, 2]] = letterboxes[0].source[0] - boxes[:, [2, 0]]
        return Detections(boxes, detections.scores, detections.classes)
