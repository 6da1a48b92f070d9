"""YOLO labels: a text file per image, with a row of `class cx cy w h`, or of `class x y x y ...`, per object."""

import re
from collections.abc import Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from ioulab.datasets.headers import Header, read_header
from ioulab.datasets.paths import numbered_lines
from ioulab.datasets.records import Record, record_of
from ioulab.datasets.repair import BOX_LIMIT, OVERHANG_LIMIT, ROUNDING, Box, check_box_count, class_number, number
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Floats, Ints, Size, areas, from_cxcywh, sizes, to_cxcywh

ROW_FORM = "A row is 'class cx cy w h', with the last four as fractions of the image"
PIXEL_SIGN = 2  # no fraction of an image is this large
BYTE_LIMIT = 64_000_000
PLAIN_ROWS, PLAIN_BYTES = re.compile(rb"(?:\d{1,5}(?: [01](?:\.\d+)?){4}(?:\r?\n|\Z))*"), 1 << 16
DECIMAL_COMMAS = re.compile(r"\d+(,0+)?([\s;]+-?\d+(,\d+)?){4,}")


def yolo_boxes(
    label: Path, image: Path, size: Size, class_count: int, has_keypoints: bool, scan_report: ScanReport
) -> list[Box]:
    lines = numbered_lines(label, BYTE_LIMIT, most=BOX_LIMIT + 1)
    check_box_count(lines)
    boxes = []
    for place, line in lines:
        with scan_report.catching(image):
            row = line.partition("#")[0].strip()
            row = row.replace(",", "." if "," in row and DECIMAL_COMMAS.fullmatch(row) else " ")
            if cells := row.replace(";", " ").split():
                kind, *values = (number(cell, place, ROW_FORM) for cell in cells)
                left, top, right, bottom = _corners(values[:4] if has_keypoints else values, place, scan_report)
                corners = left * size[0], top * size[1], right * size[0], bottom * size[1]
                boxes.append(Box(place, class_number(kind, class_count, place), corners))
    return boxes


def _corners(values: list[float], place: str, scan_report: ScanReport) -> tuple[float, float, float, float]:
    if len(values) == 5 and 0 <= values[4] <= 1:
        scan_report.note("A sixth column was taken for a confidence and left out", place)
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise IoULabError(f"{place}: the row has {len(values) + 1} numbers. {ROW_FORM}.")
    if max(values) >= PIXEL_SIGN:
        raise IoULabError(f"{place}: {max(values):g} looks like pixels. {ROW_FORM}: divide by its width and height.")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def plain_records(pairs: Sequence[tuple[Path, str | None]], class_count: int) -> list[Record | None]:
    """From images and their label files, all at once. None for any that `yolo_boxes` might repair or refuse."""
    files = {place: read for place, pair in enumerate(pairs) if (read := _plain_files(*pair))}
    counts = [len(cells) // 5 for _, cells in files.values()]
    rows = np.array(list(map(float, chain.from_iterable(cells for _, cells in files.values())))).reshape(-1, 5)
    owners = np.repeat(np.arange(len(files)), counts)
    frames = np.array([header.size * 2 for header, _ in files.values()]).reshape(-1, 4)[owners]
    corners = from_cxcywh(rows[:, 1:]) * frames
    inside = corners.clip(0, frames)
    is_odd = (
        (rows[:, 0] >= class_count)
        | (np.abs(corners - inside) > ROUNDING).any(axis=1)
        | (sizes(inside) <= 0).any(axis=1)
    )
    is_odd |= (np.abs(corners - inside) > OVERHANG_LIMIT * frames).any(axis=1)
    order = np.lexsort((*corners.T, owners))
    is_odd[order[1:]] |= (np.diff(corners[order], axis=0) == 0).all(axis=1) & (np.diff(owners[order]) == 0)  # twins
    make = record_of(
        np.column_stack((inside, rows[:, 0].clip(max=class_count), np.zeros((len(rows), 2)), areas(inside)))
    )
    odd, records = set(owners[is_odd].tolist()), list[Record | None]([None] * len(pairs))
    for owner, ((place, (header, _)), end) in enumerate(zip(files.items(), accumulate(counts), strict=True)):
        if owner not in odd:
            records[place] = make(pairs[place][0], header, slice(end - counts[owner], end), None)
    return records


def _plain_files(image: Path, label: str | None) -> tuple[Header, list[bytes]] | None:
    """The image's header and the label's numbers, if that holds nothing but rows of five."""
    if label is None:
        return None
    try:
        with open(label, "rb", buffering=0) as file:  # noqa: PTH123, for speed
            content = file.read(PLAIN_BYTES)
            is_plain = not file.read(1) and PLAIN_ROWS.fullmatch(content)
        return (read_header(image), content.split()) if is_plain else None
    except (OSError, IoULabError):
        return None


def yolo_text(boxes: Floats, classes: Ints, size: Size, scores: Floats | None = None) -> str:
    """A label file's content, with each box's score at the end of its row if they are given."""
    fractions = to_cxcywh(boxes) / (size * 2)
    rows = fractions if scores is None else np.column_stack((fractions, scores))
    return "".join(
        f"{kind} {' '.join(f'{value:.7g}' for value in row)}\n" for kind, row in zip(classes, rows, strict=True)
    )
