"""Fitting an image to a network's input, whole or in tiles, and mapping boxes there and back."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ioulab.errors import IoULabError
from ioulab.imaging.images import PIXEL_LIMIT, Pixels, fitted_size
from ioulab.imaging.pixel_values import GREY
from ioulab.utils.boxes import Floats, Size, clip

log = logging.getLogger(__name__)
TILE_OVERLAP = 0.25  # at least


@dataclass(frozen=True)
class Letterbox:
    """How one network input is made from an image: the image is resized, and then padded or cut to a tile."""

    source: Size  # of the original image
    resized: Size
    padded: Size  # depends on this image alone, so a result never depends on the rest of its batch
    offset: tuple[int, int]  # of the resized image within the input; negative for a tile

    def apply(self, resized: Pixels) -> Pixels:
        """Pad or cut the resized image to the network's input."""
        left, top = self.offset
        width, height = self.padded
        part = resized[max(-top, 0) : height - top, max(-left, 0) : width - left]
        if part.shape[:2] == (height, width):
            return part
        canvas = np.full((height, width, 3), GREY, np.uint8)
        from_corner = canvas[max(top, 0) :, max(left, 0) :]
        from_corner[: part.shape[0], : part.shape[1]] = part
        return canvas

    def to_input(self, boxes: Floats) -> Floats:
        """Map boxes from the original image to the network's input."""
        return np.asarray(boxes * self._zoom() + self._shift())

    def to_source(self, boxes: Floats) -> Floats:
        """Map boxes from the network's input to the original image, clipped to the part that the input shows."""
        in_resized = clip(boxes, self.padded) - self._shift()
        return clip(in_resized / self._zoom(), self.source)

    def window(self) -> Floats:
        """Return the part of the original image that the input shows, as a box."""
        return self.to_source(np.array([0, 0, *self.padded], float))

    def _zoom(self) -> Floats:
        """Return the factor for each of a box's four coordinates."""
        zoom_x = self.resized[0] / self.source[0]
        zoom_y = self.resized[1] / self.source[1]
        return np.array((zoom_x, zoom_y, zoom_x, zoom_y))

    def _shift(self) -> tuple[int, int, int, int]:
        left, top = self.offset
        return left, top, left, top


@dataclass(frozen=True)
class InputGeometry:
    """The rule that turns an image of any size into one network input, or into tiles."""

    frame: Size  # the image, or each tile, is resized to fit this
    tile: int = 0  # a tile's side in the original image, or 0 for whole images
    fills_frame: bool = False  # pad to the whole frame, for a fixed-size export, and not just to the stride

    @classmethod
    def square(cls, side: int, tile: int = 0) -> InputGeometry:
        """Return the geometry of a square frame."""
        return cls((side, side), tile)

    def changed(self, sides: Sequence[int], tile: int | None, stride: int) -> InputGeometry:
        """Apply --imgsz and --tile. A new tile size alone keeps the tiles' zoom, which is 1 if there were none."""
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
        """Return the size that an image is resized to, before padding or tiling."""
        if not self.tile:
            return fitted_size(source, self.frame)
        width, height = (max(round(side * self.frame[0] / self.tile), 1) for side in source)
        if width * height > PIXEL_LIMIT:
            raise IoULabError(f"an image would grow past the limit of {PIXEL_LIMIT:,} pixels. Lower --imgsz to --tile.")
        return width, height

    def letterboxes(self, source: Size, stride: int) -> list[Letterbox]:
        """Return the letterbox of the whole image, or those of its tiles row by row."""
        resized = self.resized(source)
        frame_width, frame_height = self.frame
        width, lefts = _spans(resized[0], frame_width, frame_width if self.fills_frame else stride)
        height, tops = _spans(resized[1], frame_height, frame_height if self.fills_frame else stride)
        return [Letterbox(source, resized, (width, height), (left, top)) for top in tops for left in lefts]

    def __str__(self) -> str:
        width, height = self.frame
        size = f"{width} px" if width == height else f"{width} x {height} px"
        return f"tiles of {self.tile} at {size}" if self.tile else f"at {size}"


def _spans(length: int, frame: int, stride: int) -> tuple[int, list[int]]:
    """Return the input's length along one axis, and the image's offset in each input along that axis."""
    if length <= frame:
        padded = round_up(length, stride)
        return padded, [(padded - length) // 2]
    steps = math.ceil((length - frame) / (frame * (1 - TILE_OVERLAP)))
    return frame, [-round(step * (length - frame) / steps) for step in range(steps + 1)]


def round_up(length: int, stride: int) -> int:
    """Round a length up to a multiple of the stride."""
    return -(-length // stride) * stride


def _stride_multiple(length: int, stride: int, flag: str) -> int:
    rounded = round_up(length, stride)
    if rounded != length:
        log.warning("%s: the network takes multiples of %d, so %d becomes %d.", flag, stride, length, rounded)
    return rounded
