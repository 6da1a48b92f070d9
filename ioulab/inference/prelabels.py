"""detect.py --save-dataset: the images, unpainted, with the model's boxes as their labels."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from ioulab.config.options.detection import DetectOptions
from ioulab.datasets.label_finder import IMAGE_FOLDER
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.writers import IMAGES, image_stem_for, write_labels_as
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name, is_turned_by_exif, size_of, write_image
from ioulab.inference.detector import Detector
from ioulab.inference.frames import FrameResult
from ioulab.inference.sources import ADDRESS, MediaSource
from ioulab.system.files import building, safe_name, unique_names
from ioulab.system.run_folders import naming
from ioulab.system.tables import counted
from ioulab.utils.boxes import areas

log = logging.getLogger(__name__)
DATASET_FOLDER = "dataset"
SPLIT = "train"
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo")


@contextlib.contextmanager
def saving_dataset(
    run_folder: Path, sources: Sequence[MediaSource], detector: Detector, options: DetectOptions
) -> Iterator[PrelabelledImages]:
    """Yield the images to add to. The dataset appears when the block ends, even by Ctrl-C or by a damaged source."""
    assert options.save_dataset
    folder = run_folder / DATASET_FOLDER
    places = _places_of(sources, options.source, options.save_dataset)
    ending: BaseException | None = None
    with building(folder) as draft:
        images = PrelabelledImages(draft / IMAGES, places)
        try:
            yield images
        except (KeyboardInterrupt, IoULabError) as error:
            if not images.records:
                raise
            ending = error
        if not images.records:
            raise IoULabError("no source could be read, so there is no dataset.")
        dataset = Dataset(draft, detector.names, {SPLIT: images.records}, tuple(range(len(detector.names))))
        with naming(folder):
            write_labels_as(options.save_dataset, draft, dataset, f"Model-labelled, by {detector.model.path.name}.")
    images.log_summary(folder)
    if ending:
        raise ending


class PrelabelledImages:
    """Stores a dataset's images as they are detected, and keeps their records."""

    def __init__(self, folder: Path, places: dict[MediaSource, PurePosixPath]) -> None:
        self.folder = folder
        self.places = places
        self.records: list[Record] = []
        self.turned_count = 0

    def add(self, frame_result: FrameResult) -> None:
        """Store an image or a video frame. One with no detections is a background image."""
        result = frame_result.result
        path, original = self._path_and_original(frame_result)
        boxes = result.boxes.astype(np.float64)
        no_flags = np.zeros(len(result), bool)
        record = Record(path, size_of(result.image), boxes, result.classes, no_flags, no_flags, areas(boxes))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        try:
            if original:
                with naming(path):
                    path.write_bytes(original.read_bytes())
            else:
                write_image(path, result.image)
            self.records.append(record)
        finally:
            if not self.records or self.records[-1] is not record:  # with no labels it would pass for a background
                path.unlink()

    def _path_and_original(self, frame_result: FrameResult) -> tuple[Path, Path | None]:
        """Return the image's path in the dataset, and the file to copy there, or None if its pixels are written."""
        source = frame_result.source
        place = self.folder / self.places[source]
        if frame_result.frame_info:
            return place.with_name(f"{place.name}_{frame_result.frame_info.number:06d}.jpg"), None
        original = source.location if isinstance(source.location, Path) and is_image_name(source.name) else None
        # Some tools apply the EXIF rotation and others do not. Only upright pixels fit the boxes in both.
        if original and not is_turned_by_exif(original):
            return place.with_name(place.name + source.suffix), original
        self.turned_count += original is not None
        suffix = ".jpg" if source.suffix.lower() in JPEG_SUFFIXES else ".png"
        return place.with_name(place.name + suffix), None

    def log_summary(self, folder: Path) -> None:
        """Log what the finished dataset holds."""
        log.info(
            "Wrote %s with %s to %s. The boxes are model-labelled: correct them before you train on them.",
            counted(len(self.records), "image"),
            counted(sum(len(record.boxes) for record in self.records), "box", "boxes"),
            folder,
        )
        if self.turned_count:
            log.info("Saved upright, as some tools ignore EXIF's rotation: %s.", counted(self.turned_count, "photo"))


def _places_of(
    sources: Sequence[MediaSource], arguments: Sequence[str], label_format: str
) -> dict[MediaSource, PurePosixPath]:
    """Return each source's path within the dataset's folder of images, with no suffix.

    A file keeps its folders below the one that holds all that --source names. A video gets a folder for its frames.
    """
    parents = {source: _parts(source.location.parent) for source in sources if isinstance(source.location, Path)}
    named = (Path(argument).expanduser() for argument in arguments if not ADDRESS.search(argument))
    named_folders = [_parts(path) for path in named if path.is_dir()]
    levels = zip(*{*parents.values(), *named_folders}, strict=False)  # commonpath() fails on two drives
    shared_count = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    places = []
    for source in sources:
        folders = [_kept_name(name) for name in parents.get(source, ())[shared_count:]]
        stem = source.location.stem if isinstance(source.location, Path) else source.stem
        if source.kind != "image":
            folders.append(_kept_name(source.name.replace(".", "_")))
        places.append(f"{_folder_for(folders, label_format)}/{image_stem_for(label_format, _kept_name(stem))}")
    return dict(zip(sources, map(PurePosixPath, unique_names(places)), strict=True))


def _parts(folder: Path) -> tuple[str, ...]:
    return Path(os.path.abspath(folder)).parts  # noqa: PTH100, as resolve() would follow a link to other folders


def _kept_name(name: str) -> str:
    """Return the name, unless it is a hidden one, or holds a drive's colon or a backslash."""
    return safe_name(name) if name.startswith(".") or set(name) & set(":\\") else name


def _folder_for(folders: Sequence[str], label_format: str) -> str:
    if label_format == "coco":
        return "/".join((SPLIT, *folders))
    joined = "-".join(folders) or SPLIT  # Datumaro reads only one level of folders in YOLO's layout
    return f"{joined}_" if IMAGE_FOLDER.fullmatch(joined) else joined  # readers would look for its labels beside it
