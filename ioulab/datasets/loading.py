"""From what `--data` names to a checked dataset. Nothing here writes to the dataset."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.datasets.classes import dataset_classes, note_similar_names, renumbered
from ioulab.datasets.darknet import config_from_darknet
from ioulab.datasets.dataset_config import DatasetConfig, config_from_yaml
from ioulab.datasets.discovery import config_from_folder, find_class_names
from ioulab.datasets.held_out import Divider, with_held_out_val
from ioulab.datasets.leaks import note_leaks
from ioulab.datasets.leftovers import note_leftovers
from ioulab.datasets.paths import absolute_path, walk
from ioulab.datasets.records import SPLITS, Dataset, Record
from ioulab.datasets.scan_report import ScanReport, indented_list
from ioulab.datasets.sources import NoLabelsError, SourceReader, readable_records
from ioulab.datasets.unread_formats import LABEL_SUFFIXES
from ioulab.errors import IoULabError
from ioulab.system.files import locate
from ioulab.system.tables import counted
from ioulab.system.yaml_files import read_yaml

log = logging.getLogger(__name__)


def read_dataset_config(data: Path) -> DatasetConfig:
    """Return the config of a data yaml, a folder or an annotation file, without reading its labels."""
    path = absolute_path(locate(data, "dataset"))
    if path.is_dir():
        return config_from_folder(path)
    if path.suffix.lower() == ".data":
        return config_from_darknet(path, path.parent)
    if path.suffix.lower() in LABEL_SUFFIXES:
        names = find_class_names(dict(walk(path.parent, depth=1)))
        return DatasetConfig(path, path.parent, names, splits={"train": [path]}, missing={})
    return config_from_yaml(read_yaml(path))


def load_dataset(
    data: Path,
    splits: Sequence[str],
    skip_bad: bool = False,
    divide: Divider = with_held_out_val,
    reports_leaks: bool = True,
) -> Dataset:
    """Return the dataset with those splits, each of which must have boxes. `divide` makes a missing val from train.

    Leaks are looked for between all the dataset's splits, also those that are not returned.
    """
    config = read_dataset_config(data)
    scan_report = ScanReport()
    named_splits = config.splits.keys() | config.missing.keys()
    holds_out_val = "val" not in named_splits and "train" in named_splits and "test" not in splits
    dataset = _read_dataset(config, ["train"] if holds_out_val else splits, scan_report)
    dataset = stop_or_skip_faults(dataset, scan_report, skip_bad)
    if holds_out_val:
        dataset = divide(dataset)
    for split in splits:
        if all(record.ignored.all() for record in dataset.splits[split]):
            raise IoULabError(f"{data}: the {split} split has no labels: none of its images has a box.")
    if reports_leaks:
        other_splits = config.splits.keys() - dataset.splits.keys() - ({"train"} if holds_out_val else set())
        note_leaks({split: readable_records(config, split) for split in other_splits} | dataset.splits, scan_report)
    scan_report.log_repairs()
    return dataclasses.replace(dataset, warnings=scan_report.summary())


def load_all_splits(data: Path, scan_report: ScanReport) -> Dataset:
    """Return every split that the dataset has, and hold out none. Faults are left in `scan_report`."""
    config = read_dataset_config(data)
    for split, error in config.missing.items():
        if split != "test":
            raise error
        log.warning("The test split is left out: %s", error)
    return _read_dataset(config, [split for split in SPLITS if split in config.splits], scan_report)


def stop_or_skip_faults(dataset: Dataset, scan_report: ScanReport, skip_bad: bool) -> Dataset:
    """Raise the first fault. With `skip_bad`, list the faults and return the dataset, which lacks those images."""
    if not skip_bad:
        scan_report.stop_at_faults()
    faults = scan_report.all_faults()
    if faults:
        log.warning("--skip-bad left out %s:%s", counted(len(scan_report.faults), "image"), indented_list(faults))
    return dataclasses.replace(dataset, skipped=tuple(faults))


def _read_dataset(config: DatasetConfig, splits: Sequence[str], scan_report: ScanReport) -> Dataset:
    """Read those splits, give them one list of classes, and leave out the images that have faults."""
    reader = SourceReader(config, scan_report)
    groups = {}
    for split in splits:
        if split in config.missing:
            raise config.missing[split]
        if split not in config.splits:
            raise IoULabError(f"{config.source} has no {split} split, only {', '.join(config.splits)}.")
        try:
            groups[split] = reader.read_split(split)
        except NoLabelsError as error:
            if split != "test" or len(splits) == 1:
                raise
            log.warning("The test split is left out: %s", error)

    all_groups = [group for split_groups in groups.values() for group in split_groups]
    names, category_ids = dataset_classes(config, all_groups)
    records = {}
    for split, split_groups in groups.items():
        split_records = [record for group in split_groups for record in renumbered(group, names)]
        split_records = _handle_repeats(split_records, split, scan_report)
        faulty = set(map(str, scan_report.faults))
        records[split] = [record for record in split_records if str(record.path) not in faulty]
    note_similar_names(names, scan_report)
    if "train" in splits:
        note_leftovers(config, records, scan_report)
    return Dataset(config.source, names, records, category_ids)


def _handle_repeats(records: list[Record], split: str, scan_report: ScanReport) -> list[Record]:
    """Report images that are listed twice. Only the train split keeps them, as a way to show an image more often."""
    first_records: dict[str, Record] = {}
    for record in records:
        first = first_records.setdefault(str(record.path), record)
        if first is record:
            continue
        if np.array_equal(first.boxes, record.boxes) and np.array_equal(first.classes, record.classes):
            times = "each time" if split == "train" else "once"
            scan_report.note(f"Images listed more than once in {split} count {times}", record.path)
        else:
            fault = f"{record.path} matches two entries with different boxes. Give each entry its own image file."
            scan_report.faults[record.path].append(fault)
    return records if split == "train" else list(first_records.values())
