"""Pascal VOC labels: an XML file per image. Corners are taken as written, with no one-pixel shift."""

from pathlib import Path
from xml.etree import ElementTree

from ioulab.datasets.formats import ReadContext
from ioulab.datasets.repair import RawBox, check_stated_size, parse_number
from ioulab.errors import IoULabError
from ioulab.schema import TRUTH
from ioulab.utils.boxes import Size

BYTE_LIMIT = 64_000_000
CORNERS = ("xmin", "ymin", "xmax", "ymax")
OBJECT_FORM = "An <object> has a <name>, and a <bndbox> with xmin, ymin, xmax and ymax in pixels"


def read_voc_boxes(label: Path, image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    """Return the boxes of one label file. An object that cannot be read becomes a fault of the image."""
    root = _parse(label)
    check_stated_size((_text(root, "size/width"), _text(root, "size/height")), size, str(label), image)
    boxes = []
    for number, node in enumerate(root.iterfind("{*}object"), 1):
        with context.scan_report.catching(image):
            boxes.append(_box(node, f"{label}, object {number}", context))
    return boxes


def _box(node: ElementTree.Element, location: str, context: ReadContext) -> RawBox:
    name = _text(node, "name")
    if not name:
        raise IoULabError(f"{location} has no name. {OBJECT_FORM}.")
    left, top, right, bottom = (parse_number(_text(node, f"bndbox/{key}"), location, OBJECT_FORM) for key in CORNERS)
    if 0 < max(right, bottom) <= 1 and not (right.is_integer() and bottom.is_integer()):
        raise IoULabError(f"{location}: the corners look like fractions of the image. {OBJECT_FORM}.")
    is_difficult = TRUTH.get(_text(node, "difficult").lower(), False)
    return RawBox(location, context.class_id_of(name), (left, top, right, bottom), ignored=is_difficult)


def _parse(label: Path) -> ElementTree.Element:
    if label.stat().st_size > BYTE_LIMIT:
        raise IoULabError(f"{label} is larger than the limit of {BYTE_LIMIT:,} bytes for a label file.")
    try:
        root = ElementTree.parse(label).getroot()
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        raise IoULabError(f"{label} is not well-formed XML: {error}. Correct it, and save it as UTF-8.") from None
    if root.tag.rpartition("}")[2] != "annotation":  # a tag may start with '{namespace}'
        raise IoULabError(f"{label} is not Pascal VOC, whose top element is <annotation>. Export it as Pascal VOC.")
    return root


def _text(node: ElementTree.Element, path: str) -> str:
    """Return the text at a path such as 'size/width', in any XML namespace, or '' if there is none."""
    return node.findtext("{*}" + path.replace("/", "/{*}"), "").strip()
