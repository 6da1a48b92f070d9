"""YOLO labels: a text file per image, with a row of `class cx cy w h`, or of `class x y x y ...`, per object."""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.concurrency import progress
from ioulab.datasets.findings import Findings
from ioulab.datasets.paths import read_text
from ioulab.datasets.records import Record
from ioulab.errors import IoULabError
from ioulab.images import read_size

ROW_FORM = "A row is 'class cx cy w h', with the last four as fractions of the image"
PIXEL_SIGN = 2  # no fraction of an image is this large
CLASS_LISTS = ("classes.txt", "labels.txt", "_darknet.labels", "obj.names")


class LabelFinder:
    """Finds an image's label file: under `labels` where the image is under `images`, or else beside it."""

    def __init__(self) -> None:
        self.listing = functools.cache(self._listing)
        self.folders_of = functools.cache(self._folders_of)
        self.searched: dict[Path, None] = {}
        self.claimed: set[Path] = set()

    @staticmethod
    def _listing(folder: Path) -> dict[str, Path]:
        """By stem; macOS and Windows do not mind a suffix's case, so neither can we."""
        files = folder.iterdir() if folder.is_dir() else ()
        return {file.stem: file for file in files if file.suffix.lower() == ".txt" and not file.name.startswith(".")}

    @staticmethod
    def _folders_of(folder: Path) -> list[Path]:
        for images in (folder, *folder.parents):
            if images.name.lower() in ("images", "jpegimages"):
                labels = [child for child in sorted(images.parent.iterdir()) if child.name.lower() == "labels"]
                return [(labels or [images.parent / "labels"])[0] / folder.relative_to(images), folder]
        return [folder]

    def find(self, image: Path) -> Path | None:
        for folder in self.folders_of(image.parent):
            if label := self.listing(folder).get(image.stem):
                self.searched[folder] = None
                self.claimed.add(label)
                return label
        return None

    def expected(self, image: Path) -> Path:
        return self.folders_of(image.parent)[0] / f"{image.stem}.txt"


def read_yolo(images: Sequence[Path], class_count: int, findings: Findings) -> list[Record]:
    finder, records = LabelFinder(), []
    labels = [finder.find(image) for image in images]
    if not any(labels):
        raise IoULabError(f"no labels found. For {images[0]}, expected {finder.expected(images[0])}.")
    for image, label in progress(zip(images, labels, strict=True), "Reading labels", len(images)):
        try:
            records.append(_read_record(image, label, class_count, findings))
        except IoULabError as fault:
            findings.faults.append(str(fault))
    return records


def _read_record(image: Path, label: Path | None, class_count: int, findings: Findings) -> Record:
    size, classes, corners, places = read_size(image), [], [], []
    if label is None:
        findings.note("Images with no label file count as background", image)
    for number, line in enumerate(read_text(label).splitlines() if label else (), 1):
        if cells := line.partition("#")[0].replace(",", " ").replace(";", " ").split():
            place = f"{label}, line {number}"
            values = _numbers(line, cells, place)
            classes.append(_class(values[0], class_count, place))
            corners.append(_corners(values[1:], place, findings))
            places.append(place)
    return findings.record(image, size, np.array(corners).reshape(-1, 4) * (size * 2), classes, places)


def _numbers(line: str, cells: list[str], place: str) -> list[float]:
    if "," in line and "." not in line and re.search(r"\d,\d+[\s;]+\d+,\d", line):  # 0,5 0,25: decimal commas
        cells = line.replace(",", ".").replace(";", " ").split()
    values = []
    for cell in cells:
        try:
            values.append(float(cell))
        except ValueError:
            values.append(math.nan)
        if not math.isfinite(values[-1]):
            advice = "Save the file as UTF-8" if "\0" in cell else ROW_FORM
            raise IoULabError(f"{place}: {cell[:40]!r} is not a number. {advice}.")
    return values


def _class(value: float, class_count: int, place: str) -> int:
    if not value.is_integer() or not 0 <= value < class_count:
        raise IoULabError(
            f"{place}: class {value:g} is not one of the dataset's {class_count} classes, 0 to {class_count - 1}. "
            "Correct the row, or add the class to 'names'."
        )
    return int(value)


def _corners(values: list[float], place: str, findings: Findings) -> tuple[float, float, float, float]:
    if len(values) == 5 and 0 <= values[4] <= 1:
        findings.note("A sixth column was taken for a confidence and left out", place)
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise IoULabError(f"{place}: the row has {len(values) + 1} numbers. {ROW_FORM}.")
    if max(values) >= PIXEL_SIGN:
        raise IoULabError(f"{place}: {max(values):g} looks like pixels. {ROW_FORM}: divide by its width and height.")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
