"""Pascal VOC labels: an XML file per image. Corners are taken as written, with no one-pixel shift."""

from pathlib import Path
from xml.etree import ElementTree

from ioulab.datasets.repair import Box, check_stated_size, number
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.schema import TRUTH
from ioulab.utils.boxes import Size

BYTE_LIMIT = 64_000_000
CORNERS = ("xmin", "ymin", "xmax", "ymax")
OBJECT_FORM = "An <object> has a <name>, and a <bndbox> with xmin, ymin, xmax and ymax in pixels"


def voc_boxes(label: Path, image: Path, size: Size, classes: dict[str, int], scan_report: ScanReport) -> list[Box]:
    """`classes` gains each name as it is first met."""
    root, boxes = _parse(label), []
    check_stated_size([_text(root, f"size/{side}") for side in ("width", "height")], size, str(label), image)
    for index, node in enumerate(root.iterfind("{*}object"), 1):
        with scan_report.catching(image):
            place, name = f"{label}, object {index}", _text(node, "name")
            if not name:
                raise IoULabError(f"{place} has no name. {OBJECT_FORM}.")
            left, top, right, bottom = (number(_text(node, f"bndbox/{key}"), place, OBJECT_FORM) for key in CORNERS)
            if 0 < max(right, bottom) <= 1 and (right % 1 or bottom % 1):
                raise IoULabError(f"{place}: the corners look like fractions of the image. {OBJECT_FORM}.")
            difficult = TRUTH.get(_text(node, "difficult").lower(), False)
            boxes.append(Box(place, classes.setdefault(name, len(classes)), (left, top, right, bottom), difficult))
    return boxes


def _parse(label: Path) -> ElementTree.Element:
    if label.stat().st_size > BYTE_LIMIT:
        raise IoULabError(f"{label} is larger than the limit of {BYTE_LIMIT:,} bytes for a label file.")
    try:
        root = ElementTree.parse(label).getroot()
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        raise IoULabError(f"{label} is not well-formed XML: {error}. Correct it, and save it as UTF-8.") from None
    if root.tag.rpartition("}")[2] != "annotation":
        raise IoULabError(f"{label} is not Pascal VOC, whose top element is <annotation>. Export it as that.")
    return root


def _text(node: ElementTree.Element, path: str) -> str:
    return node.findtext("{*}" + path.replace("/", "/{*}"), "").strip()
