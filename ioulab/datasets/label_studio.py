"""Label Studio's JSON: a list of tasks, each with an image's address and regions in percent of the image."""

import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from ioulab.datasets.documents import ANNOTATION_BYTE_LIMIT, JsonObject, expecting_layout, file_start, read_json
from ioulab.datasets.entries import Entry, read_entries
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.hulls import Point, ellipse_hull, hull, turned
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import NOT_A_BOX, RawBox, check_stated_size, parse_number
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name
from ioulab.utils.boxes import Size

TASK_FORM = 'A Label Studio task has an image\'s address under "data", and a list of "annotations"'
REGION_FORM = "A region has a label, and x, y, width and height in percent of the image"
Results = list[JsonObject]


def is_label_studio(path: Path) -> bool:
    """Tell whether the file is Label Studio's full JSON export."""
    start = file_start(path) if path.suffix.lower() == ".json" else ""
    keys = set(re.findall(r'"(annotations|completions|result|drafts)"\s*:\s*\[', start))
    return start.startswith("[") and bool(keys & {"annotations", "completions"} and keys & {"result", "drafts"})


def read_label_studio(path: Path, context: ReadContext) -> RecordGroup:
    """Return a record for each task that someone has annotated. A model's predictions are not labels."""
    entries = []
    for number, task in enumerate(read_json(path, ANNOTATION_BYTE_LIMIT), 1):
        location = f"{path}, task {number}"
        with context.scan_report.catching(Path(location)), expecting_layout(location, TASK_FORM):
            if annotation := _chosen_annotation(task, location, context.scan_report):
                entries.append(Entry(location, _image_path(task["data"], location), list(annotation["result"])))
    return read_entries(path, entries, _read_boxes, context)


def _chosen_annotation(task: JsonObject, location: str, scan_report: ScanReport) -> JsonObject | None:
    annotations: list[JsonObject] = task.get("annotations") or task.get("completions") or []
    annotations = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not annotations:
        scan_report.note("Tasks that were skipped or never annotated were left out", location)
        return None
    if len(annotations) > 1:
        scan_report.note("Of a task's several annotations, the ground truth or else the newest was used", location)
    return max(annotations, key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at") or "")))


def _image_path(data: JsonObject, location: str) -> str:
    """Return the image's path. A project chooses its own key for it, and local storage puts it in a query."""
    for address in data.values():
        if isinstance(address, str):
            parts = urlsplit(address)
            paths = (*parse_qs(parts.query).get("d", ()), parts.path, address)
            if path := next(filter(is_image_name, paths), None):
                return path
    raise IoULabError(f"{location} names no image file. {TASK_FORM}.")


def _read_boxes(entry: Entry[Results], image: Path, size: Size, context: ReadContext) -> list[RawBox]:
    regions: defaultdict[object, JsonObject] = defaultdict(dict)
    with expecting_layout(entry.location, REGION_FORM):
        for number, result in enumerate(entry.labels):
            # A region's shape and its label may be separate results with one id.
            regions[result.get("id") or number].update(result.get("value", {}))
            stated = (result.get("original_width"), result.get("original_height"))
            if stated[::-1] == size:  # percentages suit a resized image, but not a rotated one
                check_stated_size(stated, size, entry.location, image)

    boxes = []
    for number, region in enumerate(regions.values(), 1):
        location = f"{entry.location}, region {number}"
        if region.keys() & {"height", "points", "radiusX"}:
            with context.scan_report.catching(image), expecting_layout(location, REGION_FORM):
                boxes.append(_box(region, size, location, context))
        elif "rle" in region:
            raise IoULabError(f"{location} is a brush mask, which is not read. Label the object with a rectangle.")
        elif region.keys() & {"x", "vertices"}:
            context.scan_report.note(NOT_A_BOX, location)
    return boxes


def _box(region: JsonObject, size: Size, location: str, context: ReadContext) -> RawBox:
    def in_pixels(x: object, y: object) -> Point:
        width, height = size
        return parse_number(x, location, REGION_FORM) * width / 100, parse_number(
            y, location, REGION_FORM
        ) * height / 100

    names = [name for key, names in region.items() if key.endswith("labels") for name in names]
    names = list(dict.fromkeys(names or region.get("choices") or [""]))
    if len(names) > 1:
        context.scan_report.note("Of a region's several labels, the first was used", location)
    class_id = context.class_id_of(str(names[0]), location)
    if "points" in region:
        return RawBox(location, class_id, hull(in_pixels(*point) for point in region["points"]))

    x, y = in_pixels(region["x"], region["y"])
    degrees = parse_number(region.get("rotation") or 0, location, "A rotation is in degrees")
    if "radiusX" in region:
        return RawBox(
            location, class_id, ellipse_hull((x, y), in_pixels(region["radiusX"], region["radiusY"]), degrees)
        )
    width, height = in_pixels(region["width"], region["height"])
    left, right = sorted((x, x + width))  # a rectangle that was dragged over its own edge has a negative size
    top, bottom = sorted((y, y + height))
    return turned(RawBox(location, class_id, (left, top, right, bottom)), degrees, pivot=(x, y))
