"""labelme's JSON, which AnyLabeling and X-AnyLabeling write too: a file per image, with a list of shapes."""

import math
import re
from collections import defaultdict
from pathlib import Path

from ioulab.datasets.documents import JsonObject, expecting_layout, read_json
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.hulls import ellipse_hull, hull, is_upright, joined
from ioulab.datasets.repair import NOT_A_BOX, RawBox, check_stated_size, is_true, parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

BYTE_LIMIT = 1_000_000_000  # labelme saves a copy of the image in the file
KEYS = re.compile(r'"(shapes|imageData)"\s*:')
FILE_FORM = 'A labelme file has a list of "shapes"'
SHAPE_FORM = 'A shape has a "label", and "points" that are pairs of x and y in pixels'
RECTANGLES = ("rectangle", "rotation", "oriented_rectangle")
OUTLINES = ("polygon", "mask")  # a mask's points are the corners of its box
POINTS_AND_LINES = ("point", "points", "line", "linestrip")


def is_labelme(text: str) -> bool:
    """Tell whether the start of a JSON file is labelme's."""
    return bool(KEYS.search(text))


def read_labelme_boxes(label: Path, image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of one label file. Outlines with the same label and group are the parts of one object."""
    document = read_json(label, BYTE_LIMIT)
    with expecting_layout(label, FILE_FORM):
        shapes = list(document["shapes"])
    check_stated_size((document.get("imageWidth"), document.get("imageHeight")), size, str(label), image)
    objects = defaultdict(list)
    for number, shape in enumerate(shapes, 1):
        location = f"{label}, shape {number}"
        with context.scan_report.catching(image), expecting_layout(location, SHAPE_FORM):
            kind = shape.get("shape_type") or "polygon"  # the first releases had no other
            if kind in POINTS_AND_LINES:
                context.scan_report.note(NOT_A_BOX, location)
                continue
            box = _box(shape, kind, location, context)
            is_part = kind in OUTLINES and shape.get("group_id") is not None
            objects[(box.class_id, shape["group_id"]) if is_part else number].append(box)
    return [joined(parts) for parts in objects.values()]


def _box(shape: JsonObject, kind: str, location: str, context: ReadContext) -> RawBox:
    points = [
        (parse_number(x, location, SHAPE_FORM), parse_number(y, location, SHAPE_FORM)) for x, y in shape["points"]
    ]
    if kind == "circle":
        centre, on_rim = points
        radius = math.dist(centre, on_rim)
        corners = ellipse_hull(centre, (radius, radius))
    elif kind in (*RECTANGLES, *OUTLINES, "quadrilateral"):
        corners = hull(points)
    else:
        raise IoULabError(f"{location}: a shape of the type '{kind}' is not read. Draw a rectangle or a polygon.")
    return RawBox(
        location,
        context.class_id_of(str(shape["label"] or ""), location),
        corners,
        ignored=is_true(shape.get("difficult")),
        was_turned=kind in RECTANGLES and not is_upright(points),
    )
