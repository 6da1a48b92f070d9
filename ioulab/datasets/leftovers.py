"""Reporting what a dataset's folder holds besides its splits, and which folders were pooled into one."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ioulab.datasets.dataset_config import DatasetConfig
from ioulab.datasets.label_formats import LABEL_FOLDERS, new_label_finder
from ioulab.datasets.label_search import annotation_files
from ioulab.datasets.paths import absolute_path, child_folder, prefix_of, walk
from ioulab.datasets.records import Record
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.sources import readable_records
from ioulab.datasets.split_names import split_named_by
from ioulab.imaging.images import is_image_name

LABEL_FOLDER_NAMES = {name for names in LABEL_FOLDERS.values() for name in names}


def note_leftovers(config: DatasetConfig, records: Mapping[str, Sequence[Record]], scan_report: ScanReport) -> None:
    """Report what a user could think is in the dataset's splits and is not, and the other way round."""
    for folder in config.pooled_folders:
        scan_report.note("Folders that are named for no split were pooled into train", folder)
    if config.is_discovered:
        _note_unused_images(config, records, scan_report)
    else:
        for folder in _unused_labelled_folders(config):
            scan_report.note("Labelled folders that the data yaml does not name were left out", folder)


def _note_unused_images(
    config: DatasetConfig, records: Mapping[str, Sequence[Record]], scan_report: ScanReport
) -> None:
    """Report the images in the dataset's folder that belong to no split."""
    used = {str(record.path) for split_records in records.values() for record in split_records}
    used.update(map(str, scan_report.faults))
    for split in config.splits.keys() - records.keys():
        used.update(str(record.path) for record in readable_records(config, split))

    for folder, names in walk(config.root):
        if split_named_by(folder.relative_to(config.root).parts) == "test":
            continue
        prefix = prefix_of(folder)
        for name in filter(is_image_name, names):
            if prefix + name not in used:
                scan_report.note("Images that no split lists were left out", prefix + name)


def _unused_labelled_folders(config: DatasetConfig) -> list[Path]:
    """Return the labelled folders that lie beside those of a data yaml's splits."""
    sources = [source for split_sources in config.splits.values() for source in split_sources]
    folders = {source for source in sources if isinstance(source, Path) and source.is_dir()}
    if not all(isinstance(source, Path) and source in folders for source in sources):
        return []  # a list of images may take from any folder, and leaves others out on purpose
    root = absolute_path(config.root)
    ancestors = {ancestor for folder in folders for ancestor in folder.parents if ancestor.is_relative_to(root)}
    neighbours = {child for ancestor in ancestors for child in _subfolders(ancestor)} - ancestors - folders
    return sorted(folder for folder in neighbours if folders.isdisjoint(folder.parents) and _is_labelled(folder))


def _subfolders(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for child in folder.iterdir():
            if (
                not child.name.startswith((".", "__"))
                and child.name.lower() not in LABEL_FOLDER_NAMES
                and child.is_dir()
            ):
                yield child


def _is_labelled(folder: Path) -> bool:
    """Tell whether the folder or its `images` has labelled images. Deeper ones belong to another dataset."""
    with contextlib.suppress(OSError):
        tree = dict(walk(folder, depth=0))
        if images_folder := child_folder(folder, "images"):
            tree.update(walk(images_folder, depth=0))
        images = [parent / name for parent, names in tree.items() for name in filter(is_image_name, names)]
        return bool(images and (new_label_finder().find(images) or annotation_files(tree)))
    return False
