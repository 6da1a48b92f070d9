"""Which images and classes another tool's ids stand for.

Tools number both in several ways. A reading is one such way. It is ruled out if it does not know each of the file's
ids, or if the labels speak against it. The file is scored only if one reading is left.
"""

from __future__ import annotations

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab.config.options.validation import ValOptions
from ioulab.datasets.classes import SINGLE_CLASS, is_numbered, match_classes
from ioulab.datasets.paths import written_path
from ioulab.datasets.records import Dataset, Record, image_ids
from ioulab.errors import IoULabError
from ioulab.evaluation.results_evidence import ConfidentBoxes
from ioulab.evaluation.results_file import Column, ResultsFile
from ioulab.imaging.images import is_image_name
from ioulab.system.tables import counted, listed
from ioulab.utils.boxes import Detections, Ints

log = logging.getLogger(__name__)
UNKNOWN = -1
SHOWN_IDS = 3
MOST_UNCOVERED = 1 / 3  # of the images; a detector at a low confidence has a box in nearly all
CUT_SCORE = 0.02  # a file with no lower score was written for detection, not for mAP
MEANINGS = {  # of the values of --image-ids and --category-ids
    "dataset": "the dataset's own ids",
    "names": "names",
    "from-0": "class numbers from 0",
    "from-1": "class numbers from 1",
}
Readings = dict[str, Ints]  # by key of `MEANINGS`: each detection's image index or class id, or UNKNOWN


class PlacedResults(NamedTuple):
    """These are a file's detections for each image of a split."""

    path: Path
    image_detections: list[Detections]
    reading: str  # how the ids were read, in words


def place_results(results: ResultsFile, dataset: Dataset, split: str, options: ValOptions) -> PlacedResults:
    """Give each of the file's detections its image and its class, or raise an error that says why that is unsure."""
    records = dataset.splits[split]
    image_readings = _image_readings(results, records, split, options)
    samples = {key: ConfidentBoxes(results, records, images) for key, images in image_readings.items()}
    for sample in samples.values():
        sample.check_box_form()
    image_key = _choose(
        results.path,
        "--image-ids",
        options.image_ids,
        image_readings,
        lambda key: _fault_in_coverage(records, image_readings[key]) or samples[key].fault_in_places(),
    )
    images = image_readings[image_key]
    reading = f"images by {MEANINGS[image_key]}"

    classes: Ints = np.zeros_like(images)
    if dataset.names != SINGLE_CLASS:
        class_readings = _class_readings(results, dataset, options.category_ids)
        class_key = _choose(
            results.path,
            "--category-ids",
            options.category_ids,
            class_readings,
            lambda key: samples[image_key].fault_in_classes(class_readings[key], dataset.names),
        )
        classes = class_readings[class_key]
        reading += f", classes by {MEANINGS[class_key]}"
    _warn_of_gaps(results, records, images)
    return PlacedResults(results.path, _by_image(results, images, classes, len(records)), reading)


def _choose(path: Path, flag: str, given: str | None, readings: Readings, fault_in: Callable[[str], str | None]) -> str:
    """Return the key of the reading that the user gave, or else of the only one that the labels leave."""
    faults = {key: fault_in(key) for key in readings}
    left = [key for key, fault in faults.items() if not fault]
    if len(left) == 1:
        return left[0]
    if left:
        meanings = " or ".join(MEANINGS[key] for key in left)
        raise IoULabError(f"{path}: the ids may be {meanings}. Say which with {flag} {' or '.join(left)}.")
    key, fault = next(iter(faults.items()))
    if not given:
        raise IoULabError(f"{path}: {fault}. To score the file as it is, add {flag} {key}.")
    log.warning("%s: %s.", path, fault)
    return key


def _distinct(readings: Readings) -> Readings:
    """Keep the first of the readings that give the same result."""
    first_keys: dict[bytes, str] = {}
    for key, reading in readings.items():
        first_keys.setdefault(reading.tobytes(), key)
    return {key: readings[key] for key in first_keys.values()}


def _looked_up(column: Column, index_of: Callable[[str], int | None]) -> Ints:
    indices = (index_of(value) for value in column.values)
    return np.array([UNKNOWN if index is None else index for index in indices])[column.rows]


def _image_readings(results: ResultsFile, records: Sequence[Record], split: str, options: ValOptions) -> Readings:
    """Return the readings that know each of the file's images, or under --skip-bad the most of them."""
    ids = {str(image_id): index for index, image_id in enumerate(image_ids(records))}
    names = _ImageNames(records)
    column = results.image_ids
    keys = [options.image_ids] if options.image_ids else ["dataset", "names"]
    if results.file_names and "names" in keys:
        column = results.file_names
        keys = ["names"]
    lookups: dict[str, Callable[[str], int | None]] = {"dataset": ids.get, "names": names.index_of}
    readings = {key: _looked_up(column, lookups[key]) for key in keys}
    known_counts = {key: np.count_nonzero(images != UNKNOWN) for key, images in readings.items()}
    readings = {key: images for key, images in readings.items() if known_counts[key] == max(known_counts.values())}

    # --save-json tells equal stems apart by a suffix. A file with no such suffix has put their detections together.
    has_own_ids = all(record.id is not None for record in records) or any(
        value in ids and not names.indices_of(value) for value in column.values
    )
    if "dataset" not in readings or not (has_own_ids or options.image_ids):
        names.refuse_shared(column.values, results.path)

    images = next(iter(readings.values()))
    unknown = [column.values[row] for row in np.unique(column.rows[images == UNKNOWN])]
    if unknown:
        problem = f"{results.path} has {counted(len(unknown), 'image')} that the {split} split lacks: {_some(unknown)}"
        if len(unknown) == len(column.values) or not options.skip_bad:
            skipping = ", or leave those images out with --skip-bad" if len(unknown) < len(column.values) else ""
            raise IoULabError(
                f"{problem}. The split has the ids {_some(list(ids))}, and the files "
                f"{_some([record.path.name for record in records])}. Give the --data and --task that the file was made "
                f"for{skipping}."
            )
        log.warning("%s. Their detections are left out.", problem)
    return _distinct(readings)


class _ImageNames:
    """This finds an image by its path, its name, its stem, or its stem as a number, which is what YOLOv5 writes."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.paths = [record.path for record in records]
        self.indices_by_stem = defaultdict(list)
        for index, path in enumerate(self.paths):
            self.indices_by_stem[self._key(path.stem)].append(index)

    @staticmethod
    def _key(stem: str) -> str:
        return stem.lstrip("0") if stem.isdecimal() else unicodedata.normalize("NFC", stem)

    def indices_of(self, written: str) -> list[int]:
        """Return the images with that stem. Of several, return those whose path ends most like the written one."""
        path = written_path(written)
        stem = path.stem if is_image_name(path) else path.name
        indices = self.indices_by_stem.get(self._key(path.name)) or self.indices_by_stem.get(self._key(stem), [])

        def equal_parts(index: int) -> int:
            pairs = zip(reversed(path.parts), reversed(self.paths[index].parts), strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        most = max(map(equal_parts, indices), default=0)
        return [index for index in indices if equal_parts(index) == most]

    def index_of(self, written: str) -> int | None:
        """Return the first image that the name may stand for."""
        return next(iter(self.indices_of(written)), None)

    def refuse_shared(self, names: Sequence[str], file: Path) -> None:
        """Raise if one of the names may stand for several images."""
        for name in names:
            paths = [str(self.paths[index]) for index in self.indices_of(name)]
            if len(paths) > 1:
                raise IoULabError(
                    f"{file}: the image '{name}' may be {paths[0]} or {paths[1]}. Give each image its own name, or "
                    'write its folder and file name as "image_id".'
                )


def _class_readings(results: ResultsFile, dataset: Dataset, given: str | None) -> Readings:
    """Return the readings that know each of the file's categories. Names come before ids."""
    column = results.category_ids
    are_numbers = all(value.removeprefix("-").isdecimal() for value in column.values)
    names = results.category_names or (None if are_numbers else column)
    if names and not given and not is_numbered(dataset.names):
        class_ids = match_classes(names.values, dataset.names)  # as for a model, other classes are dropped
        return {"names": _looked_up(names, {names.values[own]: found for own, found in class_ids.items()}.get)}

    count = len(dataset.names)
    numberings = {"dataset": dataset.category_ids, "from-0": range(count), "from-1": range(1, count + 1)}
    readings = {
        key: _looked_up(column, {str(number): class_id for class_id, number in enumerate(numbers)}.get)
        for key, numbers in numberings.items()
        if given in (None, key)
    }
    complete = {key: classes for key, classes in readings.items() if UNKNOWN not in classes}
    if not complete:
        lacks = [
            f"{MEANINGS[key]} have no {column.values[column.rows[classes.argmin()]]}"
            for key, classes in _distinct(readings).items()
        ]
        raise IoULabError(
            f"{results.path}: the category ids do not fit the dataset's {counted(count, 'class', 'classes')}: "
            f'{listed(lacks)}. Give each detection a "category_name", or ignore classes with --single-cls.'
        )
    return _distinct(complete)


def _some(values: Sequence[str]) -> str:
    shown = ", ".join(f"'{value[:60]}'" for value in values[:SHOWN_IDS])
    return f"{shown} and so on" if len(values) > SHOWN_IDS else shown


def _uncovered_count(records: Sequence[Record], images: Ints) -> int:
    """Count the images that have objects, and none of the file's detections."""
    covered = set(images.tolist())
    return sum(index not in covered and not record.ignored.all() for index, record in enumerate(records))


def _fault_in_coverage(records: Sequence[Record], images: Ints) -> str | None:
    """Say so if the file seems to be for a part of the split, such as the images that a run held out."""
    missing = _uncovered_count(records, images)
    if missing <= MOST_UNCOVERED * len(records):
        return None
    return (
        f"it has no detection in {missing:,} of the split's {counted(len(records), 'image')}, so it may be for a part "
        "of them. Give a --data whose split has only the images that the tool ran on"
    )


def _warn_of_gaps(results: ResultsFile, records: Sequence[Record], images: Ints) -> None:
    """Warn of what lowers the file's mAP through no fault of its model."""
    if missing := _uncovered_count(records, images):
        log.warning(
            "%s has no detection in %s of the split's %s. Their objects count as missed.",
            results.path,
            f"{missing:,}",
            counted(len(records), "image"),
        )
    if results.scores.min() > CUT_SCORE:
        log.warning(
            "%s has no score below %.2f. If it was cut there, its mAP is too low: write it with a confidence of 0.001.",
            results.path,
            results.scores.min(),
        )


def _by_image(results: ResultsFile, images: Ints, classes: Ints, image_count: int) -> list[Detections]:
    """Return each image's detections, best first. Equal scores keep the file's order, as in pycocotools."""
    order = np.lexsort((-results.scores, images))
    order = order[(images[order] != UNKNOWN) & (classes[order] != UNKNOWN)]
    detections = Detections(results.boxes, results.scores, classes)
    starts = np.searchsorted(images[order], range(1, image_count))
    return [detections[rows] for rows in np.split(order, starts)]
