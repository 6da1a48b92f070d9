"""Fitting an image to a network's input, and mapping boxes there and back."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from ioulab.images import GREY, Pixels, fitted_size, resize
from ioulab.utils.boxes import Floats, Size, clip

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Letterbox:
    source: Size
    resized: Size
    padded: Size  # depends on this image alone, so a result never depends on the rest of its batch

    @classmethod
    def fit(cls, source: Size, frame: Size, stride: int) -> Letterbox:
        width, height = fitted_size(source, frame)
        return cls(source, (width, height), (round_up(width, stride), round_up(height, stride)))

    @property
    def offset(self) -> Size:
        return (self.padded[0] - self.resized[0]) // 2, (self.padded[1] - self.resized[1]) // 2

    def apply(self, pixels: Pixels) -> Pixels:
        """`pixels` is the source, or the source already resized."""
        if self.padded == self.resized:
            return resize(pixels, self.resized)
        (left, top), (width, height) = self.offset, self.resized
        canvas = np.full((self.padded[1], self.padded[0], 3), GREY, np.uint8)
        canvas[top : top + height, left : left + width] = resize(pixels, self.resized)
        return canvas

    def to_input(self, boxes: Floats) -> Floats:
        return np.asarray(boxes * self._zoom() + self.offset * 2)

    def to_source(self, boxes: Floats) -> Floats:
        return clip((boxes - self.offset * 2) / self._zoom(), self.source)

    def _zoom(self) -> Floats:
        return np.asarray(np.divide(self.resized * 2, self.source * 2))


def round_up(length: int, stride: int) -> int:
    return -(-length // stride) * stride


def stride_multiple(image_size: int, stride: int) -> int:
    """The size that `--imgsz` comes to."""
    if image_size % stride:
        log.warning("--imgsz must be a multiple of %d: using %d.", stride, round_up(image_size, stride))
    return round_up(image_size, stride)
