"""COCO JSON: one file of images, annotations and categories."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ioulab.datasets.headers import read_header
from ioulab.datasets.paths import child_folder, find_image, read_text, split_named_by, walk
from ioulab.datasets.records import Part
from ioulab.datasets.repair import Box, check_stated_size, make_record, number
from ioulab.datasets.scan_cache import cached_part
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.schema import TRUTH
from ioulab.system.concurrency import progress

BYTE_LIMIT = 4_000_000_000
SNIFFED_BYTES = 1 << 18
REQUIRED = {"images": ("id", "file_name"), "annotations": ("image_id", "category_id"), "categories": ("id", "name")}
BOX_FORM = '"bbox" is [x, y, width, height] in pixels'
Entries = list[dict[str, Any]]


def looks_like_coco(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    keys = set(re.findall(rb'"(images|annotations|categories)"\s*:', start))
    return (
        len(keys) == len(REQUIRED) or (len(start) == SNIFFED_BYTES and bool(keys)) or path.name.startswith("instances")
    )


def read_coco(path: Path, scan_report: ScanReport, folder: Path | None = None) -> Part:
    """`folder` holds the images, if it is known."""
    bases = [folder] if folder else _image_folders(path)
    # An image that is added may be a better match for a name, and changes the time of the folder that it is put in.
    folders = {str(inner) for base in bases for inner, _ in walk(base)}
    return cached_part(
        path, bases, [str(path), *sorted(folders)], None, scan_report, lambda own: _read(path, bases, own)
    )


def _read(path: Path, bases: list[Path], scan_report: ScanReport) -> Part:
    images, annotations, categories = _sections(path)
    categories = _real_categories(categories, annotations, path)
    classes = {str(category["id"]): index for index, category in enumerate(categories)}
    by_image, records = defaultdict(list), []
    for index, annotation in enumerate(annotations, 1):
        by_image[str(annotation["image_id"])].append((f"{path}, annotation {index}", annotation))
    for entry in progress(images, "Reading labels"):
        place, written = f"{path}, image {entry['id']}", by_image.pop(str(entry["id"]), [])
        with scan_report.catching(Path(place)):
            image = find_image(str(entry["file_name"]), bases, place)
            header, boxes = read_header(image), []
            check_stated_size((entry.get("width"), entry.get("height")), header.size, place, image)
            for box_place, annotation in written:
                with scan_report.catching(image):
                    boxes.append(_box(annotation, classes, box_place))
            records.append(make_record(image, header, boxes, scan_report, entry["id"]))
    for image_id, ((place, _), *_) in by_image.items():
        scan_report.faults[Path(place)].append(f'{place}: no entry of "images" has its image_id, {image_id}. Add one.')
    names = tuple(str(category["name"]).strip() for category in categories)
    return Part(records, path, names, tuple(category["id"] for category in categories))


def _sections(path: Path) -> tuple[Entries, Entries, Entries]:
    try:
        document = json.loads(read_text(path, BYTE_LIMIT), object_hook=_tidied)
    except json.JSONDecodeError as error:
        raise IoULabError(
            f"{path}, line {error.lineno}: not valid JSON: {error.msg} at column {error.colno}."
        ) from None
    except IoULabError:
        raise
    except (RecursionError, ValueError):
        raise IoULabError(f"{path} is nested far deeper, or has far longer numbers, than a COCO file does.") from None
    for section, keys in REQUIRED.items():
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise IoULabError(f'{path} is not a COCO detection file: it has no list of "{section}".')
        for index, entry in enumerate(document[section], 1):
            for key in keys:
                if not isinstance(entry, dict) or not isinstance(entry.get(key), int | str):
                    raise IoULabError(f'{path}: entry {index} of "{section}" needs a whole number or text as "{key}".')
        if "id" in keys and len({str(entry["id"]) for entry in document[section]}) < len(document[section]):
            raise IoULabError(f'{path}: two entries of "{section}" have the same id. Give each its own.')
    return document["images"], document["annotations"], document["categories"]


def _tidied(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of a large file
    for key in ("id", "image_id", "category_id", "iscrowd"):
        if isinstance(value := entry.get(key), float) and value.is_integer():  # as pandas writes them
            entry[key] = int(value)
    return entry


def _real_categories(categories: Entries, annotations: Entries, path: Path) -> Entries:
    """By id. Roboflow lists the project itself as an unused category that is the parent of the others."""
    used = {str(annotation["category_id"]) for annotation in annotations}
    parents = {str(one.get("supercategory")) for one in categories if one.get("supercategory") != "none"}
    real = [
        one | {"id": int(number(one["id"], f"{path}, category {one['name']}", "A category's id is a whole number"))}
        for one in categories
        if str(one["id"]) in used or one.get("supercategory") != "none" or one["name"] not in parents
    ]
    return sorted(real, key=lambda category: category["id"])


def _image_folders(path: Path) -> list[Path]:
    """Where the images of `annotations/instances_val2017.json` may be: first the folders named for its split."""
    root = path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent
    general = list(
        dict.fromkeys(folder for folder in (child_folder(root, "images", "data"), root, path.parent) if folder)
    )
    tag, split = path.stem.lower().removeprefix("instances_"), split_named_by([path.stem])
    children = [folder for parent in general for folder, _ in walk(parent, depth=1) if folder != parent]
    named = [folder for folder in children if folder.name.lower() == tag]
    named = named or [folder for folder in children if split and split_named_by([folder.name]) == split]
    return [*(inner for folder in named for inner in (folder, child_folder(folder, "images")) if inner), *general]


def _box(annotation: dict[str, Any], classes: dict[str, int], place: str) -> Box:
    kind, bbox = classes.get(str(annotation["category_id"])), annotation.get("bbox")
    if kind is None:
        raise IoULabError(
            f'{place}: no entry of "categories" has its category_id, {annotation["category_id"]}. Add one.'
        )
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise IoULabError(f"{place} has no box. {BOX_FORM}.")
    left, top, width, height = (number(value, place, BOX_FORM) for value in bbox)
    if max(left, top, width, height) <= 1 and 0 < width * height < 1:
        raise IoULabError(f"{place}: the box looks like fractions of the image. {BOX_FORM}.")
    crowd, ignore = (TRUTH.get(str(annotation.get(key)).lower(), False) for key in ("iscrowd", "ignore"))
    area = number(annotation.get("area") or 0, place, '"area" is in square pixels')
    return Box(place, kind, (left, top, left + width, top + height), ignore, crowd, area)
