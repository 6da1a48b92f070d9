"""From what `--data` names to a checked dataset. Nothing here writes to it."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.datasets.classes import dataset_classes, renumbered
from ioulab.datasets.dataset_config import DatasetConfig, describe_yaml, tidy
from ioulab.datasets.discovery import class_list, describe_folder
from ioulab.datasets.paths import prefix_of, split_named_by, walk
from ioulab.datasets.records import SPLITS, Dataset, Part, Record
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.sources import NoLabelsError, SourceReader
from ioulab.datasets.splits import hold_out, shared_images
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_picture
from ioulab.system.files import locate
from ioulab.system.tables import counted, printable
from ioulab.system.yaml_files import read_yaml

log = logging.getLogger(__name__)


def describe(data: Path) -> DatasetConfig:
    path = tidy(locate(data, "dataset"))
    if path.is_dir():
        return describe_folder(path)
    if path.suffix.lower() in (".json", ".txt"):
        return DatasetConfig(path, path.parent, class_list(dict(walk(path.parent, 1))), {"train": [path]}, {})
    return describe_yaml(read_yaml(path))


def load_dataset(data: Path, splits: Sequence[str], skip_bad: bool = False) -> Dataset:
    """With those splits, each with boxes. A missing val split is held out of train."""
    description, scan_report = describe(data), ScanReport()
    present = description.splits.keys() | description.missing.keys()
    needs_val = "val" not in present and "train" in present and "test" not in splits
    dataset = read_dataset(description, ["train"] if needs_val else splits, scan_report)
    dataset = settle(dataset, scan_report, skip_bad)
    if needs_val:
        dataset = with_held_out_val(dataset)
    for split in splits:
        if all(record.ignored.all() for record in dataset.splits[split]):
            raise IoULabError(f"{data}: the {split} split has no labels: none of its images has a box.")
    if "train" in splits and "val" in splits:
        note_shared_images(dataset, scan_report)
    scan_report.log_repairs()
    return dataset


def load_whole(data: Path, scan_report: ScanReport) -> Dataset:
    """Every split that the dataset has, and no other. Faults are left in `scan_report`."""
    description = describe(data)
    for split, error in description.missing.items():
        if split != "test":
            raise error
        log.warning("The test split is left out: %s", error)
    return read_dataset(description, [split for split in SPLITS if split in description.splits], scan_report)


def read_dataset(description: DatasetConfig, splits: Sequence[str], scan_report: ScanReport) -> Dataset:
    reader, parts = SourceReader(description, scan_report), {}
    for split in splits:
        if split not in description.splits:
            others = ", ".join(description.splits)
            raise description.missing.get(split) or IoULabError(
                f"{description.source} has no {split} split, only {others}."
            )
        try:
            parts[split] = _read_split(reader, split)
        except NoLabelsError as error:
            if split != "test" or len(splits) == 1:
                raise
            log.warning("The test split is left out: %s", error)
    names, category_ids = dataset_classes(description, [part for of_split in parts.values() for part in of_split])
    records = {
        split: [record for part in of_split for record in renumbered(part, names)] for split, of_split in parts.items()
    }
    records = {split: _without_repeats(of_split, split, scan_report) for split, of_split in records.items()}
    if description.is_discovered and "train" in splits:
        _note_unused_pictures(description, records, scan_report)
    return Dataset(description.source, names, records, category_ids)


def _without_repeats(records: list[Record], split: str, scan_report: ScanReport) -> list[Record]:
    """A training image may be listed twice on purpose, to be seen twice as often."""
    first: dict[str, Record] = {}
    for record in records:
        if (earlier := first.setdefault(str(record.path), record)) is record:
            continue
        if np.array_equal(earlier.boxes, record.boxes) and np.array_equal(earlier.classes, record.classes):
            times = "each time" if split == "train" else "once"
            scan_report.note(f"Images listed more than once in {split} count {times}", record.path)
        else:
            scan_report.faults[record.path].append(
                f"{record.path} answers to two entries with different boxes. Give each its own file."
            )
    kept, faulty = records if split == "train" else first.values(), set(map(str, scan_report.faults))
    return [record for record in kept if str(record.path) not in faulty]


def _note_unused_pictures(
    description: DatasetConfig, records: dict[str, list[Record]], scan_report: ScanReport
) -> None:
    used = {str(record.path) for of_split in records.values() for record in of_split} | set(
        map(str, scan_report.faults)
    )
    for split in description.splits.keys() - records.keys():
        with contextlib.suppress(IoULabError):  # a split that is not needed may be faulty
            parts = _read_split(SourceReader(description, ScanReport()), split)
            used |= {str(record.path) for part in parts for record in part.records}
    for folder, names in walk(description.root):
        if split_named_by(folder.relative_to(description.root).parts) != "test":
            prefix = prefix_of(folder)
            for picture in (prefix + name for name in names if is_picture(name) and prefix + name not in used):
                scan_report.note("Pictures that no split lists were left out", picture)


def _read_split(reader: SourceReader, split: str) -> list[Part]:
    """A source with no labels is background, as long as another has some."""
    parts, unlabelled = [], []
    for source in reader.description.splits[split]:
        try:
            parts.append(reader.read(source))
        except NoLabelsError as error:
            unlabelled.append(error)
    if not parts:
        raise unlabelled[0]
    return parts + [dataclasses.replace(reader.as_background(error.images), names=()) for error in unlabelled]


def settle(dataset: Dataset, scan_report: ScanReport, skip_bad: bool) -> Dataset:
    """Stop at a fault, or go on without the faulty images and list them."""
    if not skip_bad:
        scan_report.stop_at_faults()
    if faults := scan_report.all_faults():
        listing = "".join(f"\n  {printable(fault)}" for fault in faults)
        log.warning("--skip-bad left out %s:%s", counted(len(scan_report.faults), "image"), listing)
    return dataclasses.replace(dataset, skipped=tuple(faults))


def with_held_out_val(dataset: Dataset) -> Dataset:
    train, val = hold_out(dataset.splits["train"])
    log.info("The dataset has no val split: %d of its %d images are held out as one.", len(val), len(train) + len(val))
    return dataclasses.replace(
        dataset,
        splits={"train": train, "val": val} | {key: value for key, value in dataset.splits.items() if key != "train"},
        held_out=True,
    )


def note_shared_images(dataset: Dataset, scan_report: ScanReport) -> None:
    for image, twin in shared_images(dataset.splits["train"], dataset.splits["val"]):
        place = image if image == twin else f"{image} = {twin}"
        scan_report.note("Validation images are also training images, so scores will be too high", place)
