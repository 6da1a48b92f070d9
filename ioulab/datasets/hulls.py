"""The upright box around a polygon, a turned rectangle or an ellipse. Angles are in degrees, clockwise on screen."""

import math
import re
from collections.abc import Iterable, Sequence

from ioulab.datasets.repair import Corners, RawBox

Point = tuple[float, float]
TOLERANCE = 0.02  # of a shape's size: corners are rounded when they are saved


def as_points(values: Sequence[float]) -> list[Point]:
    """Return the points of x, y, x, y and so on."""
    return list(zip(values[0::2], values[1::2], strict=True))


def hull(points: Iterable[Point]) -> Corners:
    """Return the smallest upright box that holds the points."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned(box: RawBox, degrees: float, pivot: Point | None = None) -> RawBox:
    """Return the hull of the box after turning it about the pivot, or else about its centre."""
    left, top, right, bottom = box.corners
    if degrees % 360 == 0 or right <= left or bottom <= top:  # `make_record` reports a box with no area
        return box
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (left, right) for y in (top, bottom)]
    corners = hull((pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets)
    return box._replace(corners=corners, was_turned=True)


def cvat_rotation(written: object) -> float:
    """Return the angle in CVAT's `rotation` attribute. A user's own attribute of that name may hold a word."""
    return float(str(written)) if re.fullmatch(r"-?\d{1,3}(\.\d+)?", str(written)) else 0


def ellipse_hull(centre: Point, radii: Point, degrees: float = 0) -> Corners:
    """Return the smallest upright box that holds an ellipse."""
    x, y = centre
    radius_x, radius_y = radii
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def is_upright(points: Sequence[Point]) -> bool:
    """Tell whether every point is a corner of the points' hull."""
    left, top, right, bottom = hull(points)
    margin = TOLERANCE * min(right - left, bottom - top)
    return all(max(min(x - left, right - x), min(y - top, bottom - y)) <= margin for x, y in points)


def is_parallelogram(points: Sequence[Point]) -> bool:
    """Tell whether these are the four corners of a parallelogram, in any order. A rectangle in fractions is one."""
    if len(points) != 4:
        return False
    first, second, third, fourth = (complex(x, y) for x, y in points)
    gaps = (first + second - third - fourth, first + third - second - fourth, first + fourth - second - third)
    left, top, right, bottom = hull(points)
    return min(map(abs, gaps)) <= TOLERANCE * math.hypot(right - left, bottom - top)


def joined(parts: Sequence[RawBox]) -> RawBox:
    """Return one box around the parts of an object."""
    return parts[0]._replace(corners=hull(point for part in parts for point in as_points(part.corners)))
