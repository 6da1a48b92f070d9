"""The checks and repairs that every format's images and boxes go through."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab.datasets.headers import Header
from ioulab.datasets.records import Record, record_of
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

ROUNDING = 0.5  # pixels past the edge that are no one's mistake
OVERHANG_LIMIT = 0.25  # of the image's side; past it, the numbers probably mean something else
BOX_LIMIT = 100_000  # per image
Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    """As its file has it."""

    place: str  # the file, and where in it
    kind: int
    corners: Corners
    ignored: bool = False
    crowd: bool = False
    area: float = 0.0  # the file's own, if it gives one


def number(written: object, place: str, advice: str) -> float:
    try:
        value = float(written)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise IoULabError(f"{place}: {str(written)[:40]!r} is not a number. {advice}.")
    return value


def class_number(value: float, class_count: int, place: str) -> int:
    if not value.is_integer() or not 0 <= value < class_count:
        raise IoULabError(
            f"{place}: class {value:g} is not one of the classes 0 to {class_count - 1}. "
            "Correct it, or add the class to the dataset's names."
        )
    return int(value)


def check_stated_size(stated: Sequence[object], size: Size, place: str, image: Path) -> None:
    """Pixel boxes are only right for the size that they were drawn at. Some tools state none, or zeros."""
    width, height = (number(side or 0, place, "A size is in pixels") for side in stated)
    if width and height and (abs(width - size[0]) > 1 or abs(height - size[1]) > 1):
        cause = "turned, or labelled without its EXIF rotation" if (height, width) == size else "resized"
        raise IoULabError(
            f"{place}: the size is given as {width:g} x {height:g}, but {image.name} is {size[0]} x {size[1]}. Was it "
            f"{cause}? Use the image that was labelled or, if the boxes fit this one, correct the size."
        )


def check_box_count(boxes: Sequence[Box] | Sequence[tuple[str, str]]) -> None:
    """Takes an image's boxes or its label file's lines, each of which starts with its place."""
    if len(boxes) > BOX_LIMIT:
        raise IoULabError(f"{boxes[BOX_LIMIT][0]}: past the limit of {BOX_LIMIT:,} boxes in one image.")


def make_record(
    image: Path, header: Header, boxes: Sequence[Box], scan_report: ScanReport, image_id: int | str | None = None
) -> Record:
    check_box_count(boxes)
    kept: dict[tuple[object, ...], tuple[float, ...]] = {}
    for box in boxes:
        try:
            inside = _inside(box, header.size, scan_report)
        except IoULabError as fault:
            scan_report.faults[image].append(str(fault))
            continue
        if inside is None:
            scan_report.note("Boxes with no area were left out", box.place)
        elif box[1:] in kept:
            scan_report.note("Duplicate boxes were left out", box.place)
        else:
            area = box.area if box.area > 0 else (inside[2] - inside[0]) * (inside[3] - inside[1])
            kept[box[1:]] = (*inside, box.kind, box.ignored or box.crowd, box.crowd, area)
    return record_of(np.array(list(kept.values()), float).reshape(-1, 8))(image, header, slice(None), image_id)


def _inside(box: Box, size: Size, scan_report: ScanReport) -> Corners | None:
    """The box clipped to the image, or None if it has no area."""
    (left, top, right, bottom), (width, height) = box.corners, size
    if 0 <= left < right <= width and 0 <= top < bottom <= height:
        return box.corners
    described = f"{box.place}: the box from ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
    if right < left or bottom < top:
        raise IoULabError(f"{described} has a negative width or height. Correct or remove it.")
    if right == left or bottom == top:
        return None
    across, down = max(-left, right - width), max(-top, bottom - height)
    inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if (
        across > OVERHANG_LIMIT * width
        or down > OVERHANG_LIMIT * height
        or inside[2] <= inside[0]
        or inside[3] <= inside[1]
    ):
        raise IoULabError(f"{described} lies far outside the {width} x {height} image. Correct or remove it.")
    if max(across, down) > ROUNDING:
        scan_report.note("Boxes over the image's edge were clipped", box.place)
    return inside
