"""A dataset in memory, whatever format it came from."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ioulab.datasets.headers import Header
from ioulab.system.files import files_digest, unique_names
from ioulab.utils.boxes import Flags, Floats, Ints, Size

SPLITS = ("train", "val", "test")
CLASS_LIMIT = 20_000


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    path: Path
    size: Size  # upright
    boxes: Floats  # (n, 4) pixel xyxy
    classes: Ints  # (n,)
    ignored: Flags  # (n,) neither trained on nor scored: crowds, and VOC's `difficult`
    crowds: Flags  # (n,) the ignored ones that hold many objects
    areas: Floats  # (n,) what COCO's size ranges go by
    id: int | str | None = None  # the dataset's own, where its format has one
    file_bytes: int = 0
    tail: int = 0  # as its `Header` has it

    def objects(self, resized: Size | None = None) -> tuple[Floats, Ints]:
        """The boxes and classes that count, in the image as it is or once resized."""
        boxes = self.boxes[~self.ignored]
        return boxes * np.divide(resized * 2, self.size * 2) if resized else boxes, self.classes[~self.ignored]


@dataclass(frozen=True)
class Dataset:
    source: Path
    names: tuple[str, ...]
    splits: dict[str, list[Record]]
    category_ids: tuple[int, ...]  # each class's id in COCO files
    held_out: bool = False  # the val split is ours, as the dataset has none
    skipped: tuple[str, ...] = ()  # the faults of the images that were left out


@dataclass(frozen=True)
class Part:
    """The records of one folder or file, in its own numbering of the classes."""

    records: list[Record]
    origin: Path
    names: tuple[str, ...] | None = None  # None where the labels hold only numbers
    category_ids: tuple[int, ...] | None = None


def record_of(table: Floats) -> Callable[[Path, Header, slice, int | str | None], Record]:
    """Makes records that share one table of objects, whose rows are xyxy, class, ignored, crowd and area."""
    boxes, classes, ignored, crowds, areas = (
        table[:, :4],
        table[:, 4].astype(int),
        table[:, 5] > 0,
        table[:, 6] > 0,
        table[:, 7],
    )

    def make(image: Path, header: Header, rows: slice, image_id: int | str | None) -> Record:
        columns = boxes[rows], classes[rows], ignored[rows], crowds[rows], areas[rows]
        return Record(image, header.size, *columns, image_id, header.file_bytes, header.tail)

    return make


def table_of(records: Sequence[Record]) -> Floats:
    """All their objects, as `record_of` takes them."""
    columns = ("boxes", "classes", "ignored", "crowds", "areas")
    return np.column_stack([np.concatenate([getattr(record, name) for record in records]) for name in columns])


def counted_objects(records: Sequence[Record]) -> tuple[Ints, Floats, Ints]:
    """The image's place, the box and the class of every object that is not ignored."""
    counts = ~np.concatenate([record.ignored for record in records])
    images = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
    boxes, classes = np.concatenate([one.boxes for one in records]), np.concatenate([one.classes for one in records])
    return images[counts], boxes[counts], classes[counts]


def image_ids(records: Sequence[Record]) -> list[int | str]:
    """The dataset's own ids, or else the file names' stems: as numbers if all are, as COCO's are."""
    own = [record.id for record in records if record.id is not None]
    if len(set(own)) == len(records) and len(set(map(type, own))) == 1:
        return own
    stems = unique_names([record.path.stem for record in records])
    numbers: list[int | str] = [int(stem) for stem in stems if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(stems) else list(stems)


def fingerprint(dataset: Dataset) -> str:
    """Changes with the images' names and sizes and with the labels, but not when the dataset is moved."""
    digest = hashlib.sha256(repr(dataset.names).encode())
    for split, records in dataset.splits.items():
        for record in records:
            digest.update(repr((split, record.path.name, record.size, record.file_bytes)).encode())
            digest.update(record.boxes.tobytes() + record.classes.astype("<i8").tobytes() + record.ignored.tobytes())
    return digest.hexdigest()


def images_digest(dataset: Dataset) -> str:
    """Return a digest of every image's bytes. Unlike `fingerprint`, it has to read them all."""
    return files_digest([record.path for records in dataset.splits.values() for record in records])
