"""Heat maps of what an image's detections rest on."""

from __future__ import annotations

import dataclasses
import os

import cv2
import numpy as np

from ioulab.config.options.inference import DetectorOptions
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels, resize, size_of
from ioulab.inference.detector import Detector, ImageLike
from ioulab.inference.result import Result
from ioulab.schema import from_keywords
from ioulab.system.files import export_format
from ioulab.utils.boxes import Detections, Floats, areas, intersection

IMAGE_SHARE = 0.5  # of each pixel of the overlay


def heat_map(model: Detector | str | os.PathLike[str], image: ImageLike, *, hide_boxes: bool = False) -> Pixels:
    """Return an RGB copy of the image, coloured by what the model's detections in it rest on.

    `model` is a checkpoint, or a detector from `ioulab.load`, whose threshold, classes and image size then apply.
    """
    detector = model if isinstance(model, Detector) else Detector(from_keywords(DetectorOptions, {"weights": model}))
    overlaid = HeatMapper(detector).overlaid(detector(image))
    return overlaid.image if hide_boxes else overlaid.plot(hide_labels=True)


class HeatMapper:
    """Computes the heat maps of one detector's results. Any thread may call it."""

    def __init__(self, detector: Detector) -> None:
        """Raise if the detector runs an export."""
        if export_format(detector.model.path):
            raise IoULabError(
                f"heat maps need gradients, which the export {detector.model.path} does not give. "
                "Use the checkpoint (.pt) that it was exported from."
            )
        from ioulab.inference.layer_cam import LayerCam  # it imports torch, which an export runs without

        self.predictor = detector.predictor
        self.layer_cam = LayerCam(self.predictor)

    def overlaid(self, result: Result) -> Result:
        """Return the result with its heat map laid over its image, from blue for no heat to red for the most."""
        # The root keeps a large object visible beside small ones, whose heat lies in a few cells.
        levels = np.round(255 * np.sqrt(self.heat(result))).astype(np.uint8)
        colours = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)
        overlay = cv2.addWeighted(result.image, IMAGE_SHARE, colours, 1 - IMAGE_SHARE, 0)
        return dataclasses.replace(result, image=np.asarray(overlay, np.uint8))

    def heat(self, result: Result) -> Floats:
        """Return the (height, width) heat of the result's image. Its peak is 1, or it is all 0 with no detections."""
        source = size_of(result.image)
        letterboxes = self.predictor.letterboxes(source)
        resized = resize(result.image, letterboxes[0].resized)
        heat = np.zeros(resized.shape[:2], np.float32)
        for letterbox in letterboxes:
            visible = _part_in(letterbox.window(), result)
            if len(visible):
                _merge(heat, self.layer_cam.heat(letterbox.apply(resized), letterbox, visible), letterbox.offset)
        heat = np.asarray(cv2.resize(heat, source), np.float32)
        return heat / heat.max() if heat.any() else heat


def _part_in(window: Floats, found: Detections) -> Detections:
    """Return the detections that reach into a window of the image, cut to it."""
    boxes = intersection(found.boxes, window)
    return Detections(boxes, found.scores, found.classes)[areas(boxes) > 0]


def _merge(heat: Floats, input_heat: Floats, offset: tuple[int, int]) -> None:
    """Put an input's heat into the resized image's, without its padding. Where tiles overlap, the hotter counts."""
    left, top = offset
    part = input_heat[max(top, 0) :, max(left, 0) :]
    from_corner = heat[max(-top, 0) :, max(-left, 0) :]
    height, width = np.minimum(part.shape, from_corner.shape)
    shared = from_corner[:height, :width]
    np.maximum(shared, part[:height, :width], out=shared)
