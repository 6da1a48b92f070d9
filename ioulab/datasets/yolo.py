"""YOLO labels: a text file per image, with a row of `class cx cy w h`, or of `class x y x y ...`, per object.

There are two parsers, for speed. `read_yolo_boxes` defines the format: it reads any file, and reports each repair and
fault. `read_yolo_in_bulk` is much faster, and reads only the files that need neither. A test checks that they agree.
"""

import dataclasses
import re
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from ioulab.datasets.documents import most_rows_match
from ioulab.datasets.formats import ImagesAndLabels, ReadContext
from ioulab.datasets.headers import ImageHeader, read_header
from ioulab.datasets.hulls import as_points, hull, is_parallelogram, is_upright
from ioulab.datasets.records import ObjectTable, Record
from ioulab.datasets.repair import (
    OVERHANG_LIMIT,
    ROUNDING,
    Corners,
    RawBox,
    checked_class_id,
    label_rows,
    parse_number,
)
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Flags, Floats, Ints, Size, areas, from_cxcywh, sizes, to_cxcywh

ROW_FORM = "A row is 'class cx cy w h', with the last four as fractions of the image"
PIXELS_FROM = 2  # no fraction of an image is this large
NUMBERS = re.compile(r"[-+.,;\deE\s]+(#.*)?")
KEYPOINTS_ADVICE = "If the box is followed by keypoints, add 'kpt_shape' to the data yaml"
ANGLE_ADVICE = "If it is an angle, export the boxes with four corners each, as YOLO-OBB or DOTA"
DECIMAL_COMMAS = re.compile(r"\d+(,0+)?([\s;]+-?\d+(,\d+)?){4,}")  # as in '0 0,5 0,5 0,1 0,1'
PLAIN_ROWS = re.compile(rb"(?:\d{1,5}(?: [01](?:\.\d+)?){4}(?:\r?\n|\Z))*")  # five numbers, with single spaces
PLAIN_BYTES = 1 << 16


def is_yolo(text: str) -> bool:
    """Tell whether these could be the rows of YOLO files. Empty files could."""
    return not text or most_rows_match(NUMBERS, text)


def read_yolo_pose_boxes(label: Path, image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of a label file whose rows go on with keypoints."""
    if not context.has_keypoints:
        context.scan_report.note("The numbers after each box were taken for keypoints, as if with 'kpt_shape'", label)
    return read_yolo_boxes(label, image, size, dataclasses.replace(context, has_keypoints=True))


def read_yolo_boxes(label: Path, image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of one label file. A row that cannot be read becomes a fault of the image."""
    width, height = size
    boxes = []
    for location, line in label_rows(label):
        cells = _cells(line)
        if not cells:
            continue
        with context.scan_report.catching(image):
            class_value, *values = (parse_number(cell, location, ROW_FORM) for cell in cells)
            if context.has_keypoints:
                values = values[:4]
            left, top, right, bottom = _corners(values, location, context.scan_report)
            class_id = checked_class_id(class_value, context.class_count, location)
            corners = (left * width, top * height, right * width, bottom * height)
            boxes.append(RawBox(location, class_id, corners, was_turned=_is_turned_box(values)))
    return boxes


def _cells(line: str) -> list[str]:
    """Split a row at spaces, semicolons and commas, unless its commas are decimal points."""
    row = line.partition("#")[0].strip()
    if "," in row:
        row = row.replace(",", "." if DECIMAL_COMMAS.fullmatch(row) else " ")
    return row.replace(";", " ").split()


def _corners(values: list[float], location: str, scan_report: ScanReport) -> Corners:
    """Return the corners, as fractions, of the box or polygon that follows a row's class."""
    if len(values) == 5 and values[0].is_integer() and all(0 < value <= 1 for value in values[1:]):
        raise IoULabError(
            f"{location}: the row looks like 'class id cx cy w h', with a track id. Remove the second column."
        )
    if len(values) == 5 and 0 <= values[4] <= 1:
        scan_report.note(f"A sixth column was taken for a confidence and left out. {ANGLE_ADVICE}", location)
        values = values[:4]
    _check_row(values, location)
    if len(values) > 4:
        return hull(as_points(values))
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _check_row(values: list[float], location: str) -> None:
    """Raise if the values are neither a box nor a polygon in fractions of the image."""
    wrong_length = f"{location}: the row has {len(values) + 1} numbers. {ROW_FORM}."
    starts_with_fractions = all(0 <= value < PIXELS_FROM for value in values[:4])
    is_polygon = len(values) % 2 == 0 and all(-1 < value < PIXELS_FROM for value in values)
    if len(values) == 5 and starts_with_fractions:
        raise IoULabError(f"{wrong_length} The sixth is not a confidence. {ANGLE_ADVICE}.")
    if len(values) > 5 and starts_with_fractions and not is_polygon:
        raise IoULabError(f"{wrong_length} They are not a polygon either. {KEYPOINTS_ADVICE}.")
    if len(values) < 4 or len(values) % 2:
        raise IoULabError(wrong_length)
    if max(values) >= PIXELS_FROM:
        raise IoULabError(
            f"{location}: {max(values):g} looks like pixels. {ROW_FORM}. "
            "Write each box's centre and size, divided by the image's width and height."
        )


def _is_turned_box(values: list[float]) -> bool:
    """Tell whether a row's values are the four corners of a turned box, as in YOLO-OBB."""
    return len(values) == 8 and is_parallelogram(as_points(values)) and not is_upright(as_points(values))


def read_yolo_in_bulk(pairs: ImagesAndLabels, class_count: int) -> list[Record | None]:
    """Return a record for each image, or None where `read_yolo_boxes` might have something to repair or refuse."""
    headers: dict[int, ImageHeader] = {}  # by index in `pairs`
    file_cells = []
    for index, (image, label) in enumerate(pairs):
        if plain := _read_if_plain(image, label):
            headers[index], cells = plain
            file_cells.append(cells)

    # From here on, an array has a row for each box of all those files.
    box_counts = [len(cells) // 5 for cells in file_cells]
    rows = np.array(list(map(float, chain.from_iterable(file_cells)))).reshape(-1, 5)
    class_ids = rows[:, 0]
    image_indices = np.repeat(np.array(list(headers), int), box_counts)
    image_sizes = np.array([header.size for header in headers.values()]).reshape(-1, 2)
    limits = np.repeat(np.tile(image_sizes, 2), box_counts, axis=0)  # width, height, width, height
    corners = from_cxcywh(rows[:, 1:]) * limits
    clipped = corners.clip(0, limits)
    overhang = np.abs(corners - clipped)

    needs_care = class_ids >= class_count
    needs_care |= ((overhang > ROUNDING) | (overhang > OVERHANG_LIMIT * limits)).any(axis=1)
    needs_care |= (sizes(clipped) <= 0).any(axis=1)
    needs_care |= _is_duplicate(corners, image_indices)
    left_out = set(image_indices[needs_care].tolist())

    no_flags = np.zeros((len(rows), 2))  # YOLO cannot mark a box as ignored or as a crowd
    table = ObjectTable(np.column_stack((clipped, class_ids, no_flags, areas(clipped))))
    records: list[Record | None] = [None] * len(pairs)
    for (index, header), box_count, end in zip(headers.items(), box_counts, accumulate(box_counts), strict=True):
        if index not in left_out:
            image, _ = pairs[index]
            records[index] = table.record(image, header, slice(end - box_count, end))
    return records


def _read_if_plain(image: Path, label: str | None) -> tuple[ImageHeader, list[bytes]] | None:
    """Return the image's header and the label's cells, if the label is short and holds only `PLAIN_ROWS`."""
    if label is None:
        return None
    try:
        with open(label, "rb", buffering=0) as file:  # noqa: PTH123, for speed
            content = file.read(PLAIN_BYTES)
            is_plain = not file.read(1) and PLAIN_ROWS.fullmatch(content)
        return (read_header(image), content.split()) if is_plain else None
    except (OSError, IoULabError):
        return None


def _is_duplicate(corners: Floats, image_indices: Ints) -> Flags:
    """Tell for each box whether an earlier box of its image has the same corners."""
    order = np.lexsort((*corners.T, image_indices))  # this makes equal boxes neighbours
    same_corners = (np.diff(corners[order], axis=0) == 0).all(axis=1)
    same_image = np.diff(image_indices[order]) == 0
    is_duplicate = np.zeros(len(corners), bool)
    is_duplicate[order[1:]] = same_corners & same_image
    return is_duplicate


def yolo_text(boxes: Floats, classes: Ints, size: Size, scores: Floats | None = None) -> str:
    """Return the text of a label file for pixel xyxy boxes. With `scores`, each row ends with its box's score."""
    rows = to_cxcywh(boxes) / (*size, *size)
    if scores is not None:
        rows = np.column_stack((rows, scores))
    lines = []
    for class_id, row in zip(classes, rows, strict=True):
        numbers = " ".join(f"{value:.7g}" for value in row)
        lines.append(f"{class_id} {numbers}\n")
    return "".join(lines)
