"""Telling YOLO rows of a box and its keypoints from rows of a polygon, where no data yaml says which they are.

One row can often be read either way: a polygon's first two points make a large box that holds the others. So many rows
are judged together.
"""

import math
from collections import Counter
from contextlib import suppress
from itertools import combinations, pairwise

from ioulab.datasets.documents import first_rows
from ioulab.datasets.hulls import Point, as_points, is_parallelogram

BOX_VALUES = 4
MOST_VALUES = BOX_VALUES + 3 * 500
TRACED_POINTS = 12  # enough of an outline to see whether it crosses itself
AGREEING_SHARE = 0.8  # of the rows must have the same length, and fit a box with keypoints
TELLING_SHARE = 1 / 3  # of those must make no sense as a polygon
LEAST_TRIANGLES = 10  # a few rows of three points could as well be thin triangles as boxes with one keypoint
MARGIN = 0.25  # of a box's side; a keypoint may lie this far outside the box
OVERHANG = 0.05  # of the image's side; a box may pass the edge by this much
ABSENT = ((-1, -1), (0, 0))


def has_keypoints(text: str) -> bool:
    """Tell whether these are YOLO rows of a box followed by keypoints."""
    rows = []
    for row in first_rows(text):
        with suppress(ValueError):
            rows.append([float(cell) for cell in row.replace(",", " ").split()[1:]])
    if not rows:
        return False
    length, _ = Counter(map(len, rows)).most_common(1)[0]
    if not BOX_VALUES + 2 <= length <= MOST_VALUES:
        return False
    if length == BOX_VALUES + 2 and len(rows) < LEAST_TRIANGLES:
        return False
    fitting = [values for values in rows if len(values) == length and _fits_keypoints(values)]
    if len(fitting) < AGREEING_SHARE * len(rows):
        return False
    return sum(not _fits_polygon(values) for values in fitting) >= TELLING_SHARE * len(fitting)


def _fits_keypoints(values: list[float]) -> bool:
    """Tell whether the row starts with a box in the image that holds the rest, as pairs or with a visibility each."""
    x, y, width, height, *rest = values
    if abs(x - 0.5) + width / 2 > 0.5 + OVERHANG or abs(y - 0.5) + height / 2 > 0.5 + OVERHANG:
        return False

    def is_in_box(point: Point) -> bool:
        return abs(point[0] - x) <= (0.5 + MARGIN) * width and abs(point[1] - y) <= (0.5 + MARGIN) * height

    if len(rest) % 3 == 0 and set(rest[2::3]) <= {-1, 0, 1, 2}:
        triples = zip(rest[0::3], rest[1::3], rest[2::3], strict=True)
        return all(is_in_box((x, y)) or (x, y) in ABSENT or visibility <= 0 for x, y, visibility in triples)
    return len(rest) % 2 == 0 and all(is_in_box(point) or point in ABSENT for point in as_points(rest))


def _fits_polygon(values: list[float]) -> bool:
    """Tell whether the row could be an outline. A box's width and height make a stray point in one."""
    if len(values) % 2 or min(values) <= -1 or max(values) >= 2:
        return False
    points = as_points(values)
    if is_parallelogram(points):
        return True
    first, second, *rest = points
    reach = max(math.dist(first, point) for point in rest)
    is_spike = min(math.dist(second, point) for point in (first, *rest)) > 2 * reach
    edges = pairwise([points[-1], *points[:TRACED_POINTS]])
    return not is_spike and not any(_cross(*edge, *other) for edge, other in combinations(edges, 2))


def _cross(start: Point, end: Point, other_start: Point, other_end: Point) -> bool:
    """Tell whether two line segments cross. Touching is not crossing."""
    return (
        _side(start, end, other_start) * _side(start, end, other_end) < 0
        and _side(other_start, other_end, start) * _side(other_start, other_end, end) < 0
    )


def _side(start: Point, end: Point, point: Point) -> float:
    """Return a number whose sign tells on which side of a line the point lies."""
    return (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])
