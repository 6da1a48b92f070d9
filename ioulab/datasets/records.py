"""A dataset in memory, whatever format it came from."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab.datasets.headers import ImageHeader
from ioulab.system.files import files_digest, unique_names
from ioulab.utils.boxes import Flags, Floats, Ints, Size

SPLITS = ("train", "val", "test")
CLASS_LIMIT = 20_000
ANY_CLASS = "__ignore__"  # a reader's name for a region that is ignored for every class; it is labelme's too


class LabelSource(NamedTuple):
    """This says where an image's labels are written."""

    file: Path | None  # None for an image that has no label file
    locations: tuple[str, ...]  # of each box: the file, and the line or entry in it


@dataclass(frozen=True, slots=True)
class Record:
    """A record holds one image's path and size, and the objects in that image."""

    path: Path
    size: Size  # after the EXIF rotation
    boxes: Floats  # (n, 4) pixel xyxy
    classes: Ints  # (n,)
    ignored: Flags  # (n,) neither trained on nor scored: crowds, and VOC's `difficult`
    crowds: Flags  # (n,) the ignored boxes that hold many objects
    areas: Floats  # (n,) these decide whether COCO calls an object small, medium or large
    id: int | str | None = None  # the dataset's own image id, where its format has one
    file_bytes: int = 0
    tail_crc: int = 0  # see `ImageHeader`
    change_time: int = 0
    source: LabelSource | None = None  # only if the scan was asked to keep it: see `ScanReport`

    def objects(self) -> tuple[Floats, Ints]:
        """Return the boxes and classes that are not ignored."""
        return self.boxes[~self.ignored], self.classes[~self.ignored]


@dataclass(frozen=True)
class Dataset:
    """A dataset holds the records of each split, and one list of classes that all splits share."""

    source: Path
    names: tuple[str, ...]
    splits: dict[str, list[Record]]
    category_ids: tuple[int, ...]  # each class's id in COCO files
    held_out: bool = False  # the dataset has no val split, so one was taken from the train split
    skipped: tuple[str, ...] = ()  # the faults of the images that were left out
    warnings: tuple[str, ...] = ()  # what the scan warned of, in a sentence each, for reports


@dataclass(frozen=True)
class RecordGroup:
    """A group holds the records that were read from one folder or file. Its class ids index its own `names`."""

    records: list[Record]
    origin: Path
    names: tuple[str, ...] | None = None  # None where the labels hold only class ids
    category_ids: tuple[int, ...] | None = None


class ObjectTable:
    """This holds the objects of many images in one array. Records are views of its rows, which are quick to make."""

    COLUMNS = 8  # x1, y1, x2, y2, class id, ignored, crowd, area

    def __init__(self, rows: Floats) -> None:
        self._boxes = rows[:, :4]
        self._classes = rows[:, 4].astype(int)
        self._ignored = rows[:, 5] > 0
        self._crowds = rows[:, 6] > 0
        self._areas = rows[:, 7]

    def record(self, image: Path, header: ImageHeader, rows: slice, image_id: int | str | None = None) -> Record:
        """Return the record of an image whose objects are in those rows."""
        return Record(
            image,
            header.size,
            self._boxes[rows],
            self._classes[rows],
            self._ignored[rows],
            self._crowds[rows],
            self._areas[rows],
            image_id,
            header.file_bytes,
            header.tail_crc,
            header.change_time,
        )


def object_rows(records: Sequence[Record]) -> Floats:
    """Return all the records' objects as the rows that `ObjectTable` takes."""
    columns = ("boxes", "classes", "ignored", "crowds", "areas")
    return np.column_stack([np.concatenate([getattr(record, name) for record in records]) for name in columns])


def counted_objects(records: Sequence[Record]) -> tuple[Ints, Floats, Ints]:
    """Return the image index, the box and the class id of every object that is not ignored."""
    is_counted = ~np.concatenate([record.ignored for record in records])
    images = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
    boxes = np.concatenate([record.boxes for record in records])
    classes = np.concatenate([record.classes for record in records])
    return images[is_counted], boxes[is_counted], classes[is_counted]


def image_ids(records: Sequence[Record]) -> list[int | str]:
    """Return the dataset's own image ids, or else the files' stems. Stems become integers if all are, as in COCO."""
    own_ids = [record.id for record in records if record.id is not None]
    if len(set(own_ids)) == len(records) and len(set(map(type, own_ids))) == 1:
        return own_ids
    stems = unique_names([record.path.stem for record in records])
    numbers: list[int | str] = [int(stem) for stem in stems if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(stems) else list(stems)


def fingerprint(dataset: Dataset) -> str:
    """Return a digest of the labels and of the images' names and sizes. Moving the dataset does not change it.

    Runs store this digest, so the way it is computed must not change.
    """
    digest = hashlib.sha256(repr(dataset.names).encode())
    for split, records in dataset.splits.items():
        for record in records:
            digest.update(repr((split, record.path.name, record.size, record.file_bytes)).encode())
            digest.update(record.boxes.tobytes() + record.classes.astype("<i8").tobytes() + record.ignored.tobytes())
    return digest.hexdigest()


def images_digest(dataset: Dataset) -> str:
    """Return a digest of every image's bytes. Unlike `fingerprint`, it has to read them all."""
    return files_digest([record.path for records in dataset.splits.values() for record in records])
