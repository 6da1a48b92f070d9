"""The CSV of TensorFlow's object detection tutorials: a header, and then a row for each box."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ioulab.datasets.documents import file_start, first_rows
from ioulab.datasets.entries import Entry, read_entries
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.paths import read_text
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import RawBox, check_in_pixels, check_stated_size, parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

ROW_FORM = "A row has a filename, a class, and xmin, ymin, xmax and ymax in pixels"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
REQUIRED_COLUMNS = {"filename", "class", *CORNERS}
OTHER_TITLES = {  # in lower case, with no spaces or underscores
    **dict.fromkeys(("file", "image", "imagename", "imagepath", "imageid"), "filename"),
    **dict.fromkeys(("label", "classname"), "class"),
}
DELIMITERS = ",;\t|"
Row = dict[str, str]  # the cells, by column
Rows = list[tuple[str, Row]]  # each with its location


def is_tensorflow_csv(path: Path) -> bool:
    """Tell whether the file is a table with the columns that this format needs."""
    return path.suffix.lower() in (".csv", ".tsv") and _delimiter(file_start(path)) is not None


def _delimiter(text: str) -> str | None:
    """Return the delimiter of the header, or None if there is no header."""
    lines = first_rows(text)
    return next((mark for line in lines for mark in DELIMITERS if mark in line and _columns(line.split(mark))), None)


def _columns(cells: list[str]) -> list[str] | None:
    """Return the column that each cell names, or None if the cells are not a header."""
    titles = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
    columns = [title if OTHER_TITLES.get(title) in titles else OTHER_TITLES.get(title, title) for title in titles]
    return columns if set(columns) >= REQUIRED_COLUMNS else None


def read_tensorflow_csv(path: Path, context: ReadContext) -> RecordGroup:
    """Return a record for each image that the table names."""
    entries: dict[str, Entry[Rows]] = {}
    for location, row in _rows(path):
        if row["filename"]:
            entry = entries.setdefault(row["filename"], Entry(location, row["filename"], []))
            entry.labels.append((location, row))
        else:
            context.scan_report.faults[Path(location)].append(f"{location} has no filename. {ROW_FORM}.")
    return read_entries(path, list(entries.values()), _read_boxes, context)


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield the rows below the header. Tables that were joined repeat their header."""
    text = read_text(path)
    delimiter = _delimiter(text) or ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    columns = None
    try:
        for cells in reader:
            if header := _columns(cells):
                columns = header
            elif columns and any(map(str.strip, cells)) and not (len(cells) == 1 and cells[0].startswith("#")):
                location = f"{path}, line {reader.line_num}"
                if any(map(str.strip, cells[len(columns) :])):
                    raise IoULabError(
                        f"{location} has more cells than the header. Put quotes around text with '{delimiter}'."
                    )
                yield location, dict.fromkeys(columns, "") | dict(zip(columns, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise IoULabError(f"{path}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _read_boxes(entry: Entry[Rows], image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    boxes = []
    for location, row in entry.labels:
        if not any(row[column] for column in ("class", *CORNERS)):  # such a row lists an image with no objects
            continue
        with context.scan_report.catching(image):
            left, top, right, bottom = (_number(row[column], location) for column in CORNERS)
            stated = [_number(row.get(column) or "0", location) for column in ("width", "height")]
            if stated != [right - left, bottom - top]:  # some tables give the box's size here
                check_stated_size(stated, size, location, image)
            check_in_pixels((left, top, right, bottom), location, ROW_FORM)
            boxes.append(RawBox(location, context.class_id_of(row["class"], location), (left, top, right, bottom)))
    return boxes


def _number(cell: str, location: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise IoULabError(f"{location}: the comma of '{cell}' may mark thousands or decimals. Write it with no comma.")
    return parse_number(cell.replace(",", "."), location, ROW_FORM)
