"""Fitting an image to a network's input, whole or in tiles, and mapping boxes there and back."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ioulab.errors import IoULabError
from ioulab.imaging.images import GREY, PIXEL_LIMIT, Pixels, fitted_size
from ioulab.utils.boxes import Floats, Size, clip

log = logging.getLogger(__name__)
TILE_OVERLAP = 0.25  # at least


@dataclass(frozen=True)
class Letterbox:
    """One network input cut from an image."""

    source: Size
    resized: Size
    padded: Size  # depends on this image alone, so a result never depends on the rest of its batch
    offset: tuple[int, int]  # of the resized image within the input; negative for a tile

    def apply(self, resized: Pixels) -> Pixels:
        (left, top), (width, height) = self.offset, self.padded
        part = resized[max(-top, 0) : height - top, max(-left, 0) : width - left]
        if part.shape[:2] == (height, width):
            return part
        canvas = np.full((height, width, 3), GREY, np.uint8)
        canvas[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]] = part
        return canvas

    def to_input(self, boxes: Floats) -> Floats:
        return np.asarray(boxes * self._zoom() + self.offset * 2)

    def to_source(self, boxes: Floats) -> Floats:
        """Clipped to what the input shows of the image."""
        return clip((clip(boxes, self.padded) - self.offset * 2) / self._zoom(), self.source)

    def window(self) -> Floats:
        """What the input shows, as a box in the source."""
        return self.to_source(np.array([0, 0, *self.padded], float))

    def _zoom(self) -> Floats:
        return np.asarray(np.divide(self.resized * 2, self.source * 2))


@dataclass(frozen=True)
class InputGeometry:
    frame: Size  # an image is resized to fit it or, with tiles, each tile is
    tile: int = 0
    fills_frame: bool = False  # for an export of fixed size; or else an input is padded to the stride alone

    @classmethod
    def square(cls, side: int, tile: int = 0) -> InputGeometry:
        return cls((side, side), tile)

    def changed(self, sides: Sequence[int], tile: int | None, stride: int) -> InputGeometry:
        """By --imgsz and --tile. A new tile size alone keeps the zoom that tiles had, or else full resolution."""
        if tile and not sides:
            zoom = self.frame[0] / self.tile if self.tile else 1
            side = _stride_multiple(round(tile * zoom), stride, "--tile")
            return InputGeometry.square(side, round(side / zoom))
        sides = [_stride_multiple(side, stride, "--imgsz") for side in sides or self.frame[::-1]]
        tile = self.tile if tile is None else tile
        if tile and sides[0] != sides[-1]:
            raise IoULabError("tiles are square: give --imgsz one size.")
        return InputGeometry((sides[-1], sides[0]), tile)

    def resized(self, source: Size) -> Size:
        if not self.tile:
            return fitted_size(source, self.frame)
        width, height = (max(round(side * self.frame[0] / self.tile), 1) for side in source)
        if width * height > PIXEL_LIMIT:
            raise IoULabError(f"an image would grow past the limit of {PIXEL_LIMIT:,} pixels. Lower --imgsz to --tile.")
        return width, height

    def views(self, source: Size, stride: int) -> list[Letterbox]:
        """One, or the tiles row by row."""
        resized = self.resized(source)
        (width, lefts), (height, tops) = (
            _spans(length, frame, frame if self.fills_frame else stride)
            for length, frame in zip(resized, self.frame, strict=True)
        )
        return [Letterbox(source, resized, (width, height), (left, top)) for top in tops for left in lefts]

    def __str__(self) -> str:
        size = f"{self.frame[0]} px" if len(set(self.frame)) == 1 else f"{self.frame[0]} x {self.frame[1]} px"
        return f"tiles of {self.tile} at {size}" if self.tile else f"at {size}"


def _spans(length: int, frame: int, stride: int) -> tuple[int, list[int]]:
    """Along one axis, the input's length and the image's offset in each input."""
    if length <= frame:
        return round_up(length, stride), [(round_up(length, stride) - length) // 2]
    steps = math.ceil((length - frame) / (frame * (1 - TILE_OVERLAP)))
    return frame, [-round(step * (length - frame) / steps) for step in range(steps + 1)]


def round_up(length: int, stride: int) -> int:
    return -(-length // stride) * stride


def _stride_multiple(length: int, stride: int, flag: str) -> int:
    if length % stride:
        log.warning(
            "%s: the network takes multiples of %d, so %d becomes %d.", flag, stride, length, round_up(length, stride)
        )
    return round_up(length, stride)
