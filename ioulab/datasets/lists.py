"""Text files with a line per image: its path, its VOC id, or Keras YOLOv3's `path x1,y1,x2,y2,class ...`."""

import re
from pathlib import Path

from ioulab.datasets.documents import file_start, first_rows
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.headers import read_header
from ioulab.datasets.paths import child_folder, find_image, images_under, numbered_lines
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import RawBox, checked_class_id, make_record, parse_number
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.images import SUFFIXES
from ioulab.system.concurrency import progress

ANY_SUFFIX = "|".join(map(re.escape, SUFFIXES))
# An image's path, perhaps followed by Keras boxes. The path may hold spaces, so it ends at its suffix.
IMAGE_LINE = re.compile(rf"(?P<path>.+?(?:{ANY_SUFFIX}))(?:\s+(?P<boxes>[-\d][^/\\]*,[^/\\]*))?", re.IGNORECASE)
KERAS_FORM = "A box is x1,y1,x2,y2,class in pixels, with spaces only between boxes"


def listed_images(list_file: Path, root: Path, scan_report: ScanReport) -> list[Path]:
    """Return the images that a list names. A path is relative to the list's folder or to `root`."""
    images_by_id = _voc_images(list_file)
    images = []
    for location, line in numbered_lines(list_file):
        with scan_report.catching(Path(location)):
            images.append(images_by_id.get(line) or find_image(line.strip('"'), (list_file.parent, root), location))
    return images


def _voc_images(list_file: Path) -> dict[str, Path]:
    """Return a VOC dataset's images by id if the list is in its ImageSets folder, and otherwise nothing."""
    for folder in list_file.parents[:2]:
        if folder.name.lower() == "imagesets" and (images := child_folder(folder.parent, "jpegimages", "images")):
            return {path.relative_to(images).with_suffix("").as_posix(): path for path in images_under(images)}
    return {}


def starts_with_image(path: Path) -> bool:
    """Tell whether the file's first line is an image's path, with or without boxes."""
    return any(map(IMAGE_LINE.fullmatch, first_rows(file_start(path))[:1]))


def is_keras_list(path: Path) -> bool:
    """Tell whether any line of the file has boxes after an image's path."""
    if not starts_with_image(path):
        return False
    try:
        matches = (IMAGE_LINE.fullmatch(line) for _, line in numbered_lines(path))
    except IoULabError:  # reading it as a list of images reports this
        return False
    return any(match and match["boxes"] for match in matches)


def read_keras(list_file: Path, context: ReadContext) -> RecordGroup:
    """Return a record for each line of a Keras YOLOv3 list."""
    scan_report = context.scan_report
    records = []
    seen: set[Path] = set()
    for location, line in progress(numbered_lines(list_file), "Reading labels"):
        with scan_report.catching(Path(location)):
            match = IMAGE_LINE.fullmatch(line)
            if not match:
                raise IoULabError(f"{location}: expected an image's path, then its boxes. {KERAS_FORM}.")
            image = find_image(match["path"], (list_file.parent, context.root), location)
            if image in seen:
                fault = f"{location}: {image.name} has an earlier line too. Put all its boxes on one line."
                scan_report.faults[image].append(fault)
            seen.add(image)
            boxes = [_keras_box(text, context.class_count, location) for text in (match["boxes"] or "").split()]
            records.append(make_record(image, read_header(image), boxes, scan_report, label_file=list_file))
    return RecordGroup(records, list_file)


def _keras_box(text: str, class_count: int, location: str) -> RawBox:
    cells = text.split(",")
    if len(cells) != 5:
        raise IoULabError(f"{location}: '{text[:60]}' is not a box. {KERAS_FORM}.")
    left, top, right, bottom, class_value = (parse_number(cell, location, KERAS_FORM) for cell in cells)
    return RawBox(location, checked_class_id(class_value, class_count, location), (left, top, right, bottom))
