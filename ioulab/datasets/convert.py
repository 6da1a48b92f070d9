"""ioulab convert: write a copy of a dataset as COCO or YOLO."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ioulab.config.options.datasets import ConvertOptions
from ioulab.datasets.label_finder import IMAGE_FOLDER
from ioulab.datasets.leaks import note_leaks
from ioulab.datasets.loading import load_all_splits, stop_or_skip_faults
from ioulab.datasets.paths import names_in
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.split_names import split_named_by
from ioulab.datasets.splits import split_by_shares
from ioulab.datasets.writers import IMAGES, image_stem_for, write_labels_as
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name
from ioulab.system.concurrency import progress
from ioulab.system.files import building, unique_names
from ioulab.system.run_folders import naming, written_by_ioulab

log = logging.getLogger(__name__)


def run_conversion(options: ConvertOptions) -> None:
    """Write the copy to a new folder, which appears only when it is complete."""
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise IoULabError(
            f"--out {options.out} exists and is not an empty folder. Nothing is overwritten: choose another folder."
        )
    if options.data.is_dir():  # before reading, as such a folder often has no labels
        _refuse_painted_images(options.data / name for name in names_in(options.data) if is_image_name(name))
    scan_report = ScanReport()
    dataset = load_all_splits(options.data, scan_report)
    dataset = stop_or_skip_faults(dataset, scan_report, options.skip_bad)
    _refuse_painted_images(record.path for records in dataset.splits.values() for record in records)
    if any(out.is_relative_to(folder.resolve()) for folder in _own_folders(dataset)):
        raise IoULabError(
            f"--out {options.out} is inside the dataset, which is never written to. Choose another folder."
        )
    if shares := options.shares():
        dataset = _split_anew(dataset, shares, options.seed or 0)
        note_leaks(dataset.splits, scan_report)

    if options.to == "yolo":
        _note_ignored_boxes(dataset, scan_report)
    with naming(options.out), building(out) as folder:
        copied = {
            split: _copy_images(records, folder / IMAGES / split, options.to, scan_report)
            for split, records in dataset.splits.items()
        }
        write_labels_as(options.to, folder, dataclasses.replace(dataset, splits=copied))
    scan_report.log_repairs()
    counts = ", ".join(f"{len(records):,} {split}" for split, records in dataset.splits.items())
    log.info("Wrote %s images to %s", counts, options.out)


def _refuse_painted_images(images: Iterable[Path]) -> None:
    """Raise if any of the images is one of IoULab's results. A model would learn to find the painted boxes."""
    names_by_folder = defaultdict(list)
    for image in images:
        names_by_folder[image.parent].append(image.name)
    for folder, names in names_by_folder.items():
        if painted := written_by_ioulab(folder, names):
            raise IoULabError(
                f"{folder} holds results of detect or of another command, and {min(painted)} has boxes painted on. "
                "Put the original photos and the labels folder in a new folder, and convert that."
            )


def _own_folders(dataset: Dataset) -> set[Path]:
    """Return the folders in which a copy would be taken for more of the dataset's images."""
    image_folders = {record.path.parent for records in dataset.splits.values() for record in records}
    above_splits = {folder.parent for folder in image_folders if split_named_by([folder.name])}
    return {dataset.source, *image_folders, *(folder for folder in above_splits if IMAGE_FOLDER.fullmatch(folder.name))}


def _split_anew(dataset: Dataset, shares: dict[str, float], seed: int) -> Dataset:
    """Pool the images of all splits, each once, and divide them in those shares."""
    if len(dataset.splits) > 1:
        log.info("The dataset's own splits (%s) are pooled, and divided anew.", ", ".join(dataset.splits))
    pooled = {record.path: record for records in dataset.splits.values() for record in records}
    splits = split_by_shares(list(pooled.values()), list(shares.values()), seed)
    return dataclasses.replace(dataset, splits=dict(zip(shares, splits, strict=True)))


def _copy_images(records: Sequence[Record], folder: Path, label_format: str, scan_report: ScanReport) -> list[Record]:
    """Copy the images into one folder, and return the copies' records."""
    folder.mkdir(parents=True)
    stems = unique_names([image_stem_for(label_format, record.path.stem) for record in records])
    copies = [folder / (stem + record.path.suffix) for stem, record in zip(stems, records, strict=True)]
    for record, copy in progress(zip(records, copies, strict=True), "Copying", len(copies)):
        copy.write_bytes(record.path.read_bytes())  # shutil.copyfile would blame the source for a full disk
        if copy.name != record.path.name:
            scan_report.note("Images were renamed, as their names were taken", f"{record.path} to {copy.name}")
    return [dataclasses.replace(record, path=copy) for record, copy in zip(records, copies, strict=True)]


def _note_ignored_boxes(dataset: Dataset, scan_report: ScanReport) -> None:
    for records in dataset.splits.values():
        for record in records:
            for _ in range(record.ignored.sum()):
                scan_report.note(
                    "Crowd and difficult boxes were left out, as YOLO labels cannot mark them", record.path
                )
