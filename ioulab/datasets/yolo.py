"""YOLO labels: a text file per image, with a row of `class cx cy w h`, or of `class x y x y ...`, per object."""

import re
from pathlib import Path

import numpy as np

from ioulab.datasets.findings import Findings
from ioulab.datasets.paths import numbered_lines
from ioulab.datasets.repair import Box, class_number, number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Floats, Ints, Size, to_cxcywh

ROW_FORM = "A row is 'class cx cy w h', with the last four as fractions of the image"
PIXEL_SIGN = 2  # no fraction of an image is this large
BYTE_LIMIT = 64_000_000
DECIMAL_COMMAS = re.compile(r"\d+(,0+)?([\s;]+-?\d+(,\d+)?){4,}")


def yolo_boxes(
    label: Path, image: Path, size: Size, class_count: int, has_keypoints: bool, findings: Findings
) -> list[Box]:
    boxes = []
    for place, line in numbered_lines(label, BYTE_LIMIT):
        with findings.catching(image):
            row = line.partition("#")[0].strip()
            row = row.replace(",", "." if "," in row and DECIMAL_COMMAS.fullmatch(row) else " ")
            if cells := row.replace(";", " ").split():
                kind, *values = (number(cell, place, ROW_FORM) for cell in cells)
                left, top, right, bottom = _corners(values[:4] if has_keypoints else values, place, findings)
                corners = left * size[0], top * size[1], right * size[0], bottom * size[1]
                boxes.append(Box(place, class_number(kind, class_count, place), corners))
    return boxes


def _corners(values: list[float], place: str, findings: Findings) -> tuple[float, float, float, float]:
    if len(values) == 5 and 0 <= values[4] <= 1:
        findings.note("A sixth column was taken for a confidence and left out", place)
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise IoULabError(f"{place}: the row has {len(values) + 1} numbers. {ROW_FORM}.")
    if max(values) >= PIXEL_SIGN:
        raise IoULabError(f"{place}: {max(values):g} looks like pixels. {ROW_FORM}: divide by its width and height.")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def yolo_text(boxes: Floats, classes: Ints, size: Size, scores: Floats | None = None) -> str:
    """A label file's content, with each box's score at the end of its row if they are given."""
    fractions = to_cxcywh(boxes) / (size * 2)
    rows = fractions if scores is None else np.column_stack((fractions, scores))
    return "".join(
        f"{kind} {' '.join(f'{value:.7g}' for value in row)}\n" for kind, row in zip(classes, rows, strict=True)
    )
