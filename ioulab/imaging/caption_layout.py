"""Finding a place for a box's caption, where it hides no object and no other caption."""

from collections.abc import Iterator

import numpy as np

from ioulab.utils.boxes import Ints, Size

MOST_HIDDEN = 0.2  # the share of any one box that all captions together may cover
Box = tuple[int, int, int, int]


class CaptionLayout:
    """Gives out the places of one image's captions. Those that ask first get the best places."""

    def __init__(self, boxes: Ints, image_size: Size, outset: int) -> None:
        """`boxes` are (n, 4) xyxy within the image, and their lines reach `outset` pixels beyond them."""
        self.image_size = image_size
        self.outset = outset
        self._obstacles: list[Box] = [tuple(box) for box in boxes.tolist()]  # the boxes, and then the captions
        # The pixels of each obstacle that may still be covered.
        self._spare = [MOST_HIDDEN * (right - left) * (bottom - top) for left, top, right, bottom in self._obstacles]
        # The obstacles again, as rows of left, top, -right and -bottom, so that one comparison finds those nearby.
        self._edges = np.empty((4, 2 * len(boxes)), np.int32)
        self._edges[:, : len(boxes)] = (boxes * (1, 1, -1, -1)).T

    def place(self, index: int, size: Size) -> Box | None:
        """Take a place of that size for the caption of that box, or return None if each would hide too much."""
        nearby = self._nearby(self._obstacles[index], size)
        for place in self._places(self._obstacles[index], size):
            covered = self._covered_by(place, nearby)
            if covered is not None:
                self._take(place, covered)
                return place
        return None

    def _nearby(self, box: Box, size: Size) -> list[int]:
        """Return the obstacles that a caption of the box could reach."""
        left, top, right, bottom = box
        reach_x = size[0] + self.outset
        reach_y = size[1] + self.outset
        limits = np.array([[right + reach_x], [bottom + reach_y], [reach_x - left], [reach_y - top]], np.int32)
        is_near = (self._edges[:, : len(self._obstacles)] < limits).all(axis=0)
        nearby: list[int] = np.flatnonzero(is_near).tolist()
        return nearby

    def _places(self, box: Box, size: Size) -> Iterator[Box]:
        """Yield the places along the box's edges, the most usual first. Each is pushed into the image."""
        left, top, right, bottom = box
        width, height = size
        flush_left = left - self.outset
        flush_right = right + self.outset - width
        corners = (
            (flush_left, top - height),
            (flush_left, top),
            (flush_left, bottom),
            (flush_right, top - height),
            (flush_right, bottom),
            (right, top),
            (left - width, top),
            (flush_left, bottom - height),
        )
        image_width, image_height = self.image_size
        for x, y in corners:
            place_left = max(min(x, image_width - width), 0)
            place_top = max(min(y, image_height - height), 0)
            yield place_left, place_top, place_left + width, place_top + height

    def _covered_by(self, place: Box, nearby: list[int]) -> dict[int, int] | None:
        """Return how many pixels of each obstacle the place covers, or None if that is too many for any."""
        left, top, right, bottom = place
        covered = {}
        for index in nearby:
            other_left, other_top, other_right, other_bottom = self._obstacles[index]
            if other_left < right and left < other_right and other_top < bottom and top < other_bottom:
                width = min(right, other_right) - max(left, other_left)
                height = min(bottom, other_bottom) - max(top, other_top)
                covered[index] = width * height
                if covered[index] > self._spare[index]:
                    return None
        return covered

    def _take(self, place: Box, covered: dict[int, int]) -> None:
        for index, pixels in covered.items():
            self._spare[index] -= pixels
        left, top, right, bottom = place
        self._edges[:, len(self._obstacles)] = (left, top, -right, -bottom)
        self._obstacles.append(place)
        self._spare.append(0)
