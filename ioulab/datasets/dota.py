"""DOTA labels: a text file per image, with a row of four corners, a class name and a difficulty per object."""

import re
from pathlib import Path

from ioulab.datasets.documents import NUMBER, most_rows_match
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.hulls import as_points, hull, is_upright
from ioulab.datasets.repair import RawBox, check_in_pixels, label_rows, parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

ROW_FORM = "A DOTA row is 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', with the corners in pixels"
HEADER = re.compile(r"(?i)(imagesource|gsd|acquisition dates?)\s*:.*")
CORNERS = rf"(?:{NUMBER}\s+){{8}}"
NAMED_ROW = rf"{CORNERS}(?!{NUMBER}(?:\s|$))\S.*"
NUMBERED_ROW = rf"(?=.*\s[1-9]\d){CORNERS}\d+\s+[012]"  # unlike a YOLO row, it has a value of 10 or more
ANY_ROW = re.compile(rf"{HEADER.pattern}|{NAMED_ROW}|{NUMBERED_ROW}")
DIFFICULTIES = ("0", "1", "2")  # DOTA's tiling tool gives 2 to an object that it cut


def is_dota(text: str) -> bool:
    """Tell whether these are the rows of DOTA files."""
    return most_rows_match(ANY_ROW, text)


def read_dota_boxes(label: Path, image: Path, _size: Size, context: ReadContext) -> list[RawBox]:
    """Return the upright hulls of one label file's objects."""
    boxes = []
    for location, line in label_rows(label):
        if not HEADER.fullmatch(line):
            with context.scan_report.catching(image):
                boxes.append(_box(line.split(), location, context))
    return boxes


def _box(cells: list[str], location: str, context: ReadContext) -> RawBox:
    if len(cells) < 9:
        raise IoULabError(f"{location}: the row has {len(cells)} values. {ROW_FORM}.")
    points = as_points([parse_number(cell, location, ROW_FORM) for cell in cells[:8]])
    check_in_pixels(hull(points), location, ROW_FORM)
    name_words = cells[8:]
    difficulty = name_words.pop() if len(name_words) > 1 and name_words[-1] in DIFFICULTIES else "0"
    class_id = context.class_id_of(" ".join(name_words), location)
    return RawBox(location, class_id, hull(points), ignored=difficulty != "0", was_turned=not is_upright(points))
