"""The checks and repairs that every format's images and boxes go through."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab.datasets.documents import LABEL_BYTE_LIMIT
from ioulab.datasets.headers import ImageHeader
from ioulab.datasets.paths import numbered_lines
from ioulab.datasets.records import LabelSource, ObjectTable, Record
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.schema import TRUTH
from ioulab.utils.boxes import Size

ROUNDING = 0.5  # a box that passes the edge by this many pixels is clipped with no warning
OVERHANG_LIMIT = 0.25  # of the image's side; further out, the numbers probably mean something else
BOX_LIMIT = 100_000  # per image
NOT_A_BOX = "Shapes that outline no object, such as points and lines, were left out"
Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


class RawBox(NamedTuple):
    """This is a box as a reader found it, in pixels, before any check or repair."""

    location: str  # the file, and the line or entry in it
    class_id: int
    corners: Corners
    ignored: bool = False
    crowd: bool = False
    area: float = 0.0  # 0 if the file gives none
    was_turned: bool = False  # `corners` is the upright hull of a turned box


def parse_number(written: object, location: str, advice: str) -> float:
    """Return the value as a finite number, or raise an error that ends with the advice."""
    try:
        value = float(written)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise IoULabError(f"{location}: {str(written)[:40]!r} is not a number. {advice}.")
    return value


def is_true(written: object) -> bool:
    """Tell whether a flag is set, however the file spells that."""
    return TRUTH.get(str(written).strip().lower(), False)


def check_in_pixels(corners: Corners, location: str, advice: str) -> None:
    """Raise if corners that should be in pixels are fractions of the image."""
    _, _, right, bottom = corners
    if 0 < max(right, bottom) <= 1 and not (right.is_integer() and bottom.is_integer()):
        raise IoULabError(f"{location}: the corners look like fractions of the image. {advice}.")


def checked_class_id(value: float, class_count: int, location: str) -> int:
    """Return the value as a class id, or raise if the dataset has no such class."""
    if not value.is_integer() or not 0 <= value < class_count:
        raise IoULabError(
            f"{location}: class {value:g} is not one of the classes 0 to {class_count - 1}. "
            "Correct the label, or add the class to the dataset's names."
        )
    return int(value)


def check_stated_size(stated: Sequence[object], size: Size, location: str, image: Path) -> None:
    """Raise if the label states another size than the image has, since its pixel boxes would then be wrong."""
    width, height = (parse_number(side or 0, location, "A size is in pixels") for side in stated)
    if not width or not height:  # some tools state no size, or zeros
        return
    if abs(width - size[0]) > 1 or abs(height - size[1]) > 1:
        cause = "rotated, or labelled without its EXIF rotation" if (height, width) == size else "resized"
        raise IoULabError(
            f"{location}: the size is given as {width:g} x {height:g}, but {image.name} is {size[0]} x {size[1]}. "
            f"Was the image {cause}? Use the image that was labelled. If the boxes fit this image, correct the size."
        )


def too_many_boxes(location: str) -> IoULabError:
    """Return the error for the first box past `BOX_LIMIT`."""
    return IoULabError(f"{location}: past the limit of {BOX_LIMIT:,} boxes in one image.")


def label_rows(label: Path) -> list[tuple[str, str]]:
    """Return the location and text of each row of a label file that has a row for each box."""
    rows = numbered_lines(label, LABEL_BYTE_LIMIT, most=BOX_LIMIT + 1)
    if len(rows) > BOX_LIMIT:
        location, _ = rows[BOX_LIMIT]
        raise too_many_boxes(location)
    return rows


def make_record(
    image: Path,
    header: ImageHeader,
    boxes: Sequence[RawBox],
    scan_report: ScanReport,
    image_id: int | str | None = None,
    label_file: Path | None = None,
) -> Record:
    """Return the image's record. Boxes are clipped, empty and duplicate ones are dropped, and faults are noted."""
    if len(boxes) > BOX_LIMIT:
        raise too_many_boxes(boxes[BOX_LIMIT].location)
    rows: dict[tuple[object, ...], tuple[float, ...]] = {}
    locations = []
    for box in boxes:
        try:
            corners = _clipped(box, header.size, scan_report)
        except IoULabError as fault:
            scan_report.faults[image].append(str(fault))
            continue
        content = box[1:]  # all except the location
        if corners is None:
            scan_report.note("Boxes with no area were left out", box.location)
        elif content in rows:
            scan_report.note("Duplicate boxes were left out", box.location)
        else:
            if box.was_turned:
                scan_report.note("Turned boxes were replaced by the upright boxes around them", box.location)
            left, top, right, bottom = corners
            area = box.area if box.area > 0 else (right - left) * (bottom - top)
            rows[content] = (*corners, box.class_id, box.ignored or box.crowd, box.crowd, area)
            locations.append(box.location)
    table = ObjectTable(np.array(list(rows.values()), float).reshape(-1, ObjectTable.COLUMNS))
    record = table.record(image, header, slice(None), image_id)
    if scan_report.keeps_sources:
        return dataclasses.replace(record, source=LabelSource(label_file, tuple(locations)))
    return record


def _clipped(box: RawBox, size: Size, scan_report: ScanReport) -> Corners | None:
    """Return the box clipped to the image, or None if it has no area."""
    left, top, right, bottom = box.corners
    width, height = size
    if 0 <= left < right <= width and 0 <= top < bottom <= height:
        return box.corners
    subject = f"{box.location}: the box from ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
    if right < left or bottom < top:
        raise IoULabError(f"{subject} has a negative width or height. Correct or remove it.")
    if right == left or bottom == top:
        return None

    overhang_x = max(-left, right - width)
    overhang_y = max(-top, bottom - height)
    is_far_out = overhang_x > OVERHANG_LIMIT * width or overhang_y > OVERHANG_LIMIT * height
    misses_image = right <= 0 or bottom <= 0 or left >= width or top >= height
    if is_far_out or misses_image:
        raise IoULabError(f"{subject} lies far outside the {width} x {height} image. Correct or remove it.")
    if max(overhang_x, overhang_y) > ROUNDING:
        scan_report.note("Boxes over the image's edge were clipped", box.location)
    return max(left, 0), max(top, 0), min(right, width), min(bottom, height)
