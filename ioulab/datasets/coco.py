"""COCO JSON: one file of images, annotations and categories."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ioulab.datasets.documents import ANNOTATION_BYTE_LIMIT, JsonObject, read_json
from ioulab.datasets.formats import ReadContext
from ioulab.datasets.headers import read_header
from ioulab.datasets.hulls import cvat_rotation, turned
from ioulab.datasets.image_finder import image_folders_of
from ioulab.datasets.paths import find_image, walk
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import RawBox, check_stated_size, is_true, make_record, parse_number
from ioulab.datasets.scan_cache import read_with_cache
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.unread_formats import not_read_message, unread_format
from ioulab.errors import IoULabError
from ioulab.system.concurrency import progress

SNIFFED_BYTES = 1 << 18
REQUIRED_KEYS = {  # of each entry, by section
    "images": ("id", "file_name"),
    "annotations": ("image_id", "category_id"),
    "categories": ("id", "name"),
}
BOX_FORM = '"bbox" is [x, y, width, height] in pixels'


def looks_like_coco(path: Path) -> bool:
    """Tell from its name and its first bytes whether a file is a COCO file."""
    if path.suffix.lower() != ".json" or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    if re.match(rb"\W*?\[", start):  # other tools' lists have "annotations" too
        return False
    sections = set(re.findall(rb'"(images|annotations|categories)"\s*:', start))
    needed = 1 if len(start) == SNIFFED_BYTES else len(REQUIRED_KEYS)  # a long file shows only its first section
    return len(sections) >= needed or path.name.startswith("instances")


def read_coco(path: Path, context: ReadContext) -> RecordGroup:
    """Return a record for each image of a COCO file."""
    image_folders = [context.image_folder] if context.image_folder else image_folders_of(path)
    # The cache watches the folders too: an image that is added later may be a better match for a file name.
    watched_folders = {str(folder) for top in image_folders for folder, _ in walk(top)}
    return read_with_cache(
        origin=path,
        settings=image_folders,
        files=[str(path), *sorted(watched_folders)],
        images=None,
        scan_report=context.scan_report,
        read=lambda scan_report: _read(path, image_folders, scan_report),
    )


def _read(path: Path, image_folders: list[Path], scan_report: ScanReport) -> RecordGroup:
    document = _parse(path)
    categories = _real_categories(document["categories"], document["annotations"], path)
    class_ids = {str(category["id"]): class_id for class_id, category in enumerate(categories)}
    annotations_by_image = defaultdict(list)
    for number, annotation in enumerate(document["annotations"], 1):
        location = f"{path}, annotation {number}"
        if scan_report.keeps_sources and "id" in annotation:
            location += f" (id {annotation['id']})"
        annotations_by_image[str(annotation["image_id"])].append((location, annotation))

    records = []
    for entry in progress(document["images"], "Reading labels"):
        location = f"{path}, image {entry['id']}"
        annotations = annotations_by_image.pop(str(entry["id"]), [])
        with scan_report.catching(Path(location)):
            image = find_image(str(entry["file_name"]), image_folders, location)
            header = read_header(image)
            check_stated_size((entry.get("width"), entry.get("height")), header.size, location, image)
            boxes = []
            for box_location, annotation in annotations:
                with scan_report.catching(image):
                    boxes.append(_box(annotation, class_ids, box_location))
            records.append(make_record(image, header, boxes, scan_report, entry["id"], label_file=path))

    for image_id, annotations in annotations_by_image.items():  # no image took these
        location, _ = annotations[0]
        fault = f'{location}: no entry of "images" has its image_id, {image_id}. Add one.'
        scan_report.faults[Path(location)].append(fault)
    names = tuple(str(category["name"]).strip() for category in categories)
    return RecordGroup(records, path, names, tuple(category["id"] for category in categories))


def _parse(path: Path) -> dict[str, list[JsonObject]]:
    """Return the file's three sections, once their entries are known to have the required keys."""
    document = read_json(path, ANNOTATION_BYTE_LIMIT, object_hook=_tidied)
    return {section: _checked_section(document, section, path) for section in REQUIRED_KEYS}


def _checked_section(document: object, section: str, path: Path) -> list[JsonObject]:
    entries = document.get(section) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        if unread_format(path):  # a long file of Datumaro's starts like COCO
            raise IoULabError(not_read_message(path))
        raise IoULabError(f'{path} is not a COCO detection file: it has no list of "{section}".')
    keys = REQUIRED_KEYS[section]
    for number, entry in enumerate(entries, 1):
        for key in keys:
            if not isinstance(entry, dict) or not isinstance(entry.get(key), int | str):
                raise IoULabError(f'{path}: entry {number} of "{section}" needs a whole number or text as "{key}".')
    if "id" in keys and len({str(entry["id"]) for entry in entries}) < len(entries):
        raise IoULabError(f'{path}: two entries of "{section}" have the same id. Give each entry its own id.')
    return entries


def _tidied(entry: JsonObject) -> JsonObject:
    entry.pop("segmentation", None)  # it is most of a large file's memory
    for key in ("id", "image_id", "category_id", "iscrowd"):
        value = entry.get(key)
        if isinstance(value, float) and value.is_integer():  # pandas writes 1 as 1.0
            entry[key] = int(value)
    return entry


def _real_categories(categories: list[JsonObject], annotations: list[JsonObject], path: Path) -> list[JsonObject]:
    """Return the categories sorted by id, without the unused parent category that Roboflow adds for the project."""
    used_ids = {str(annotation["category_id"]) for annotation in annotations}
    parents = {str(category.get("supercategory")) for category in categories} - {"none"}
    real = []
    for category in categories:
        is_project = category.get("supercategory") == "none" and category["name"] in parents
        if is_project and str(category["id"]) not in used_ids:
            continue
        location = f"{path}, category {category['name']}"
        category_id = int(parse_number(category["id"], location, "A category's id is a whole number"))
        real.append(category | {"id": category_id})
    return sorted(real, key=lambda category: category["id"])


def _box(annotation: JsonObject, class_ids: dict[str, int], location: str) -> RawBox:
    category_id = annotation["category_id"]
    class_id = class_ids.get(str(category_id))
    if class_id is None:
        raise IoULabError(f'{location}: no entry of "categories" has its category_id, {category_id}. Add one.')
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise IoULabError(f"{location} has no box. {BOX_FORM}.")
    left, top, width, height = (parse_number(value, location, BOX_FORM) for value in bbox)
    if max(left, top, width, height) <= 1 and 0 < width * height < 1:
        raise IoULabError(f"{location}: the box looks like fractions of the image. {BOX_FORM}.")
    is_ignored = is_true(annotation.get("ignore"))
    is_crowd = is_true(annotation.get("iscrowd"))
    area = parse_number(annotation.get("area") or 0, location, '"area" is in square pixels')
    box = RawBox(location, class_id, (left, top, left + width, top + height), is_ignored, is_crowd, area)
    attributes = annotation.get("attributes")
    return turned(box, cvat_rotation(attributes.get("rotation"))) if isinstance(attributes, dict) else box
