"""Reading another tool's detections, in COCO's results format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ioulab.datasets.coco import BOX_FORM
from ioulab.datasets.documents import ANNOTATION_BYTE_LIMIT, JsonObject, expecting_layout, read_json
from ioulab.datasets.repair import parse_number
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Floats, Ints

LAYOUT = 'Results in COCO\'s format are a list of objects, each with "image_id", "category_id", "bbox" and "score"'
SCORE_FORM = '"score" is a confidence from 0 to 1'
LARGEST_FRACTION = 1.5  # of an image's side; a box that sticks out may pass 1


class Column(NamedTuple):
    """This holds what each detection says of its image, or of its class. Most values repeat."""

    values: list[str]  # each once
    rows: Ints  # (detections,) indices into `values`

    @classmethod
    def of(cls, written: Sequence[str]) -> Column:
        """Return the column of those values."""
        indices = {value: index for index, value in enumerate(dict.fromkeys(written))}
        return cls(list(indices), np.array([indices[value] for value in written]))


@dataclass(frozen=True)
class ResultsFile:
    """This holds a file's detections as it writes them. Some tools write names beside the ids."""

    path: Path
    image_ids: Column
    file_names: Column | None
    category_ids: Column
    category_names: Column | None
    xywh: Floats
    scores: Floats

    @property
    def boxes(self) -> Floats:
        """Return the boxes as xyxy."""
        return np.hstack((self.xywh[:, :2], self.xywh[:, :2] + self.xywh[:, 2:]))


def read_results(path: Path) -> ResultsFile:
    """Read a list of detections, or a whole COCO file whose annotations have scores."""
    document = read_json(path, ANNOTATION_BYTE_LIMIT, object_hook=_without_mask)
    with expecting_layout(path, LAYOUT):
        entries = _with_names(document) if isinstance(document, dict) else list(document)
    if not entries:
        raise IoULabError(f"{path} holds no detections.")
    numbers = np.array([_box_and_score(entry, f"{path}, detection {row}") for row, entry in enumerate(entries, 1)])
    xywh = numbers[:, :4]
    if xywh.max() <= LARGEST_FRACTION:
        raise IoULabError(f"{path}: the boxes look like fractions of the image. {BOX_FORM}.")
    return ResultsFile(
        path,
        image_ids=_column(entries, "image_id"),
        file_names=_optional_column(entries, "file_name"),
        category_ids=_column(entries, "category_id"),
        category_names=_optional_column(entries, "category_name"),
        xywh=xywh,
        scores=numbers[:, 4],
    )


def _without_mask(entry: JsonObject) -> JsonObject:
    entry.pop("segmentation", None)  # it is most of a large file's memory
    return entry


def _with_names(document: JsonObject) -> list[JsonObject]:
    """Return a whole COCO file's annotations, each with the names that the file gives its image and its category."""
    file_names = {_text(image["id"]): image.get("file_name") for image in document.get("images") or ()}
    class_names = {_text(category["id"]): category.get("name") for category in document.get("categories") or ()}
    return [
        {
            "file_name": file_names.get(_text(entry.get("image_id"))),
            "category_name": class_names.get(_text(entry.get("category_id"))),
        }
        | entry
        for entry in document["annotations"]
    ]


def _box_and_score(entry: Any, location: str) -> tuple[float, ...]:
    """Check one detection, and return its x, y, width, height and score."""
    for key in ("image_id", "category_id", "bbox", "score"):
        if not isinstance(entry, dict) or entry.get(key) is None:
            raise IoULabError(f'{location} has no "{key}". {LAYOUT}.')
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise IoULabError(f"{location} has no box of four numbers. {BOX_FORM}.")
    left, top, width, height = (parse_number(value, location, BOX_FORM) for value in entry["bbox"])
    if min(width, height) < 0:
        raise IoULabError(f"{location}: the box has a negative size. {BOX_FORM}.")
    score = parse_number(entry["score"], location, SCORE_FORM)
    if not 0 <= score <= 1:
        raise IoULabError(f"{location} has the score {score:g}. {SCORE_FORM}.")
    return left, top, width, height, score


def _column(entries: Sequence[JsonObject], key: str) -> Column:
    return Column.of([_text(entry[key]) for entry in entries])


def _optional_column(entries: Sequence[JsonObject], key: str) -> Column | None:
    return _column(entries, key) if all(entry.get(key) for entry in entries) else None


def _text(value: object) -> str:
    is_whole = isinstance(value, float) and value.is_integer()  # pandas writes 1 as 1.0
    return f"{value:.0f}" if is_whole else str(value).strip()
