"""VisDrone's detection labels: a text file per image, with a row of eight whole numbers per object."""

import re
from pathlib import Path

from ioulab.datasets.documents import most_rows_match
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.records import ANY_CLASS
from ioulab.datasets.repair import RawBox, label_rows
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

ROW_FORM = (
    "A VisDrone row is 'left,top,width,height,score,category,truncation,occlusion' in whole numbers, "
    "with a score of 0 or 1 and a category from 0 to 11"
)
GAP = r"(?:\.0+)?[,;\s]+"  # a table program may have added '.0', or changed the separator
ROW = re.compile(rf"(-?\d{{1,6}}){GAP}" * 4 + rf"([01]){GAP}(\d|1[01]){GAP}-?\d{GAP}-?\d(?:\.0+)?[,;\s]*")
VISDRONE_CLASSES = (  # categories 1 to 10
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
CATEGORIES = (
    ANY_CLASS,
    *VISDRONE_CLASSES,
    ANY_CLASS,
)  # 0 is an ignored region, and 11 is 'others', which is not scored


def is_visdrone(text: str) -> bool:
    """Tell whether these are the rows of VisDrone files."""
    return most_rows_match(ROW, text)


def read_visdrone_boxes(label: Path, image: Path, _size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of one label file. A score of 0 marks a box that is ignored."""
    boxes = []
    for location, line in label_rows(label):
        with context.scan_report.catching(image):
            row = ROW.fullmatch(line)
            if not row:
                raise IoULabError(f"{location}: cannot read '{line[:60]}'. {ROW_FORM}.")
            left, top, width, height, score, category = map(int, row.groups())
            corners = (left, top, left + width, top + height)
            class_id = context.class_id_of(CATEGORIES[category], location)
            boxes.append(RawBox(location, class_id, corners, ignored=score == 0))
    return boxes
