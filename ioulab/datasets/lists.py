"""Text files with a line per image: its path, its VOC id, or Keras YOLOv3's `path x1,y1,x2,y2,class ...`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ioulab.datasets.headers import read_header
from ioulab.datasets.paths import child_folder, find_image, numbered_lines, pictures_under
from ioulab.datasets.records import Part
from ioulab.datasets.repair import Box, class_number, make_record, number
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.images import SUFFIXES
from ioulab.system.concurrency import progress

# The path may hold spaces, so it ends at its suffix.
KERAS_LINE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:\s+([-\d][^/\\]*,[^/\\]*))?", re.IGNORECASE)
KERAS_FORM = "A box is x1,y1,x2,y2,class in pixels, with spaces only between boxes"


def is_keras_list(listing: Path) -> bool:
    return any((match := KERAS_LINE.fullmatch(line)) and match[2] for _, line in numbered_lines(listing))


def listed_images(listing: Path, root: Path, scan_report: ScanReport) -> list[Path]:
    """Paths count from the list's folder or from `root`."""
    by_id, images = _voc_images(listing), []
    for place, line in numbered_lines(listing):
        with scan_report.catching(Path(place)):
            images.append(by_id.get(line) or find_image(line.strip('"'), (listing.parent, root), place))
    return images


def _voc_images(listing: Path) -> dict[str, Path]:
    """By id, for a list in ImageSets."""
    for folder in listing.parents[:2]:
        if folder.name.lower() == "imagesets" and (images := child_folder(folder.parent, "jpegimages", "images")):
            return {path.relative_to(images).with_suffix("").as_posix(): path for path in pictures_under(images)}
    return {}


def read_keras(listing: Path, root: Path, class_count: int, scan_report: ScanReport) -> Part:
    records, seen = [], set[Path]()
    for place, line in progress(numbered_lines(listing), "Reading labels"):
        with scan_report.catching(Path(place)):
            if not (match := KERAS_LINE.fullmatch(line)):
                raise IoULabError(f"{place}: expected an image's path, then its boxes. {KERAS_FORM}.")
            image = find_image(match[1], (listing.parent, root), place)
            if image in seen:
                scan_report.faults[image].append(
                    f"{place}: {image.name} has an earlier line too. Put its boxes on one."
                )
            seen.add(image)
            boxes = [_keras_box(text.split(","), class_count, place) for text in (match[2] or "").split()]
            records.append(make_record(image, read_header(image), boxes, scan_report))
    return Part(records, listing)


def _keras_box(cells: Sequence[str], class_count: int, place: str) -> Box:
    if len(cells) != 5:
        raise IoULabError(f"{place}: '{','.join(cells)[:60]}' is not a box. {KERAS_FORM}.")
    left, top, right, bottom, kind = (number(cell, place, KERAS_FORM) for cell in cells)
    return Box(place, class_number(kind, class_count, place), (left, top, right, bottom))
