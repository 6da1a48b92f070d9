"""CVAT's own XML, 'CVAT for images': one file, with an <image> of shapes for each image."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from ioulab.datasets.documents import ANNOTATION_BYTE_LIMIT, file_start, read_xml
from ioulab.datasets.entries import Entry, read_entries
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.hulls import as_points, ellipse_hull, hull, joined, turned
from ioulab.datasets.image_finder import ImageFinder
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import NOT_A_BOX, RawBox, check_stated_size, is_true, parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

START = re.compile(r"<annotations\b.*?<(version|meta|image\s[^>]*name=)", re.DOTALL)
SHAPE_FORM = "A <box> has a label, and xtl, ytl, xbr and ybr in pixels"
POLYGON_FORM = "A polygon's points are 'x,y;x,y;...' in pixels"
OUTLINES = ("polygon", "mask")


def is_cvat(path: Path) -> bool:
    """Tell whether the file is CVAT's XML."""
    return path.suffix.lower() == ".xml" and bool(START.search(file_start(path)))


def read_cvat(path: Path, context: ReadContext) -> RecordGroup:
    """Return a record for each image of the file."""
    top = read_xml(path, ANNOTATION_BYTE_LIMIT)
    if top.find("track") is not None:
        raise IoULabError(f"{path} is 'CVAT for video', which is not read. Export the task as 'CVAT for images'.")
    return read_entries(path, _entries(path, top), _read_boxes, context)


def images_by_subset(path: Path, root: Path) -> dict[str, list[Path]]:
    """Return the images of each subset of a project. Reading the file reports those that are missing."""
    finder = ImageFinder(path, root)
    subsets = defaultdict(list)
    for entry in _entries(path, read_xml(path, ANNOTATION_BYTE_LIMIT)):
        with suppress(IoULabError):
            image = finder.find(entry.written_path, entry.location)
            subsets[entry.labels.get("subset") or "default"].append(image)
    return subsets


def _entries(path: Path, top: Element) -> list[Entry[Element]]:
    entries = []
    for number, node in enumerate(top.iterfind("image"), 1):
        # The export of a project has a folder of images for each subset.
        written = "/".join(filter(None, (node.get("subset"), node.get("name"))))
        entries.append(Entry(f"{path}, image {node.get('id', number)}", written, node))
    return entries


def _read_boxes(entry: Entry[Element], image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the image's boxes. Outlines with the same label and group are the parts of one object."""
    check_stated_size((entry.labels.get("width"), entry.labels.get("height")), size, entry.location, image)
    objects = defaultdict(list)
    for number, shape in enumerate(entry.labels, 1):
        location = f"{entry.location}, shape {number}"
        if shape.tag == "tag" or is_true(shape.get("outside")):
            continue
        if shape.tag not in ("box", "ellipse", *OUTLINES):
            context.scan_report.note(NOT_A_BOX, location)
            continue
        with context.scan_report.catching(image):
            box = _box(shape, location, context)
            group = shape.get("group_id", "0")
            objects[(box.class_id, group) if shape.tag in OUTLINES and group != "0" else number].append(box)
    return [joined(parts) for parts in objects.values()]


def _box(shape: Element, location: str, context: ReadContext) -> RawBox:
    def number(key: str) -> float:
        return parse_number(shape.get(key, ""), f"{location}, {key}", SHAPE_FORM)

    degrees = number("rotation") if "rotation" in shape.attrib else 0
    if shape.tag == "box":
        corners = (number("xtl"), number("ytl"), number("xbr"), number("ybr"))
    elif shape.tag == "ellipse":
        corners = ellipse_hull((number("cx"), number("cy")), (number("rx"), number("ry")), degrees)
    elif shape.tag == "mask":
        corners = (number("left"), number("top"), number("left") + number("width"), number("top") + number("height"))
    else:
        values = [parse_number(cell, location, POLYGON_FORM) for cell in re.split("[,;]", shape.get("points", ""))]
        if len(values) % 2:
            raise IoULabError(f"{location} has {len(values)} numbers. {POLYGON_FORM}.")
        corners = hull(as_points(values))

    flags = {node.get("name"): is_true(node.text) for node in shape.iterfind("attribute")}
    class_id = context.class_id_of(shape.get("label", ""), location)
    box = RawBox(location, class_id, corners, ignored=flags.get("difficult", False), crowd=flags.get("is_crowd", False))
    return turned(box, degrees) if shape.tag == "box" else box
