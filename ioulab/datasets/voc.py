"""Pascal VOC labels: an XML file per image. Corners are taken as written, with no one-pixel shift."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from ioulab.datasets.documents import LABEL_BYTE_LIMIT, read_xml
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.hulls import cvat_rotation, hull, is_upright, turned
from ioulab.datasets.repair import RawBox, check_in_pixels, check_stated_size, is_true, parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

CORNERS = ("xmin", "ymin", "xmax", "ymax")
DIOR_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
HEADER_TAGS = ("folder", "filename", "path", "source", "owner", "size", "segmented")
OBJECT_FORM = "An <object> has a <name>, and a <bndbox> with xmin, ymin, xmax and ymax in pixels"
TURNED_FORM = "A <robndbox> has cx, cy, w and h in pixels, and an angle in radians"


def is_voc(text: str) -> bool:
    """Tell whether the start of an XML file has Pascal VOC's top element."""
    return bool(re.search(r"<(\w+:)?annotation\b", text))


def read_voc_boxes(label: Path, image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of one label file. An object that cannot be read becomes a fault of the image."""
    root = read_xml(label, LABEL_BYTE_LIMIT)
    if _tag(root) != "annotation":
        raise IoULabError(f"{label} is not Pascal VOC, whose top element is <annotation>. Export it as Pascal VOC.")
    check_stated_size((_text(root, "size/width"), _text(root, "size/height")), size, str(label), image)
    nodes = root.findall("{*}object")
    if not nodes:
        _check_is_background(root, label)
    boxes = []
    for number, node in enumerate(nodes, 1):
        with context.scan_report.catching(image):
            boxes.append(_box(node, f"{label}, object {number}", context))
    return boxes


def _check_is_background(root: Element, label: Path) -> None:
    """Raise if a file with no <object> has numbers enough for a box in some other layout."""
    for child in root:
        texts = [text for node in child.iter() for text in (node.text or "", *node.attrib.values())]
        numbers = [text for text in re.split(r"[\s,;]+", " ".join(texts)) if re.fullmatch(r"-?[\d.]+", text)]
        if _tag(child) not in HEADER_TAGS and len(numbers) >= len(CORNERS):
            raise IoULabError(
                f"{label} is not Pascal VOC: its labels are in <{_tag(child)}>. {OBJECT_FORM}. Export it as Pascal VOC."
            )


def _box(node: Element, location: str, context: ReadContext) -> RawBox:
    def numbers(path: str, keys: tuple[str, ...], form: str) -> list[float]:
        return [parse_number(_text(node, path.format(key)), location, form) for key in keys]

    class_id = context.class_id_of(_text(node, "name"), location)
    is_difficult = is_true(_text(node, "difficult"))
    if node.find("{*}bndbox") is not None:
        left, top, right, bottom = numbers("bndbox/{}", CORNERS, OBJECT_FORM)
        check_in_pixels((left, top, right, bottom), location, OBJECT_FORM)
        return turned(RawBox(location, class_id, (left, top, right, bottom), is_difficult), _rotation(node))
    if _text(node, "robndbox/x_left_top"):  # as in DIOR-R
        xs = numbers("robndbox/x_{}", DIOR_CORNERS, OBJECT_FORM)
        ys = numbers("robndbox/y_{}", DIOR_CORNERS, OBJECT_FORM)
        points = list(zip(xs, ys, strict=True))
        return RawBox(location, class_id, hull(points), is_difficult, was_turned=not is_upright(points))
    if node.find("{*}robndbox") is not None:  # as roLabelImg writes it
        x, y, width, height, radians = numbers("robndbox/{}", ("cx", "cy", "w", "h", "angle"), TURNED_FORM)
        if abs(radians) > math.tau + 0.01:
            raise IoULabError(f"{location}: the angle {radians:g} looks like degrees. {TURNED_FORM}.")
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return turned(RawBox(location, class_id, corners, is_difficult), math.degrees(radians))
    raise IoULabError(f"{location} has no box. {OBJECT_FORM}. Export it as Pascal VOC.")


def _rotation(node: Element) -> float:
    """Return the degrees by which CVAT turned the box."""
    for attribute in node.iterfind("{*}attributes/{*}attribute"):
        if _text(attribute, "name") == "rotation":
            return cvat_rotation(_text(attribute, "value"))
    return 0


def _tag(node: Element) -> str:
    return node.tag.rpartition("}")[2]  # a tag may start with '{namespace}'


def _text(node: Element, path: str) -> str:
    """Return the text at a path such as 'size/width', in any XML namespace, or '' if there is none."""
    return node.findtext("{*}" + path.replace("/", "/{*}"), "").strip()
