"""One list of classes for a dataset whose files each have their own, and matching a model's classes to it."""

import dataclasses
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ioulab.checkpoints.metadata import numbered_names
from ioulab.datasets.dataset_config import DatasetConfig, names_problem
from ioulab.datasets.records import ANY_CLASS, Dataset, Record, RecordGroup
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError

log = logging.getLogger(__name__)
SINGLE_CLASS = ("item",)
NOT_CLASSES = (ANY_CLASS, "_background_")  # labelme's list of classes starts with these


def dataset_classes(config: DatasetConfig, groups: Sequence[RecordGroup]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the dataset's class names, and each class's category id for COCO files."""
    ids_by_name: dict[str, int] = {}
    for group in groups:  # val comes after train and so wins: saved predictions must use its ids
        if group.names and group.category_ids:
            ids_by_name.update(zip(group.names, group.category_ids, strict=False))
    names = _class_names(config, groups, ids_by_name)
    for group in groups:
        if group.names and (problem := names_problem(group.names)):
            raise IoULabError(f"{group.origin}: {problem}")

    category_ids = tuple(ids_by_name[name] for name in names if name in ids_by_name)
    if len(set(category_ids)) < len(names):
        category_ids = tuple(range(len(names)))
    return names, category_ids


def _class_names(config: DatasetConfig, groups: Sequence[RecordGroup], ids_by_name: dict[str, int]) -> tuple[str, ...]:
    """Return the config's names, or else the labels' names (COCO's sorted by id, VOC's by name), or else numbers."""
    label_names = {name for group in groups for name in group.names or ()} - {ANY_CLASS}
    uses_ids = any(len(record.classes) for group in groups if group.names is None for record in group.records)
    if config.names is not None and not (label_names and is_numbered(config.names)):
        if config.names[:2] == NOT_CLASSES and not uses_ids:
            return tuple(name for name in config.names if name not in NOT_CLASSES or name in label_names)
        return config.names
    if (label_names and not uses_ids) or all(group.names is not None for group in groups):
        return tuple(sorted(label_names, key=lambda name: (ids_by_name.get(name, 0), name)))

    log.warning("The classes have no names. Put them in classes.txt, one a line, or under 'names' in a data yaml.")
    labelled = (record for group in groups for record in group.records if len(record.classes))
    highest_id = max((int(record.classes.max()) for record in labelled), default=0)
    return numbered_names(highest_id + 1)


def renumbered(group: RecordGroup, names: tuple[str, ...]) -> list[Record]:
    """Return the group's records with class ids that index the dataset's `names` in place of the group's own."""
    if group.names is None or group.names == names:
        return group.records
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    new_ids = np.array([class_ids.get(name, -1) for name in group.names], int)
    records = []
    if ANY_CLASS in group.names and ANY_CLASS not in names:
        new_ids[group.names.index(ANY_CLASS)] = len(names)
    for record in group.records:
        classes = new_ids[record.classes]
        unknown = record.classes[classes < 0]
        if len(unknown):
            raise IoULabError(
                f"{group.origin}: {record.path.name} has the class '{group.names[unknown[0]]}', which is not among "
                f"the dataset's names ({', '.join(names)}). Add the class to the names, or correct the label."
            )
        records.append(_with_regions_for_each_class(dataclasses.replace(record, classes=classes), len(names)))
    return records


def _with_regions_for_each_class(record: Record, class_count: int) -> Record:
    """Turn each box whose class id is `class_count` into a crowd region of every class, as COCO's have one class."""
    is_region = record.classes == class_count
    if not is_region.any():
        return record
    objects = np.flatnonzero(~is_region)
    regions = np.flatnonzero(is_region)
    rows = np.concatenate((objects, regions.repeat(class_count)))
    source = record.source
    if source:
        source = source._replace(locations=tuple(source.locations[row] for row in rows))
    return dataclasses.replace(
        record,
        source=source,
        boxes=record.boxes[rows],
        classes=np.concatenate((record.classes[objects], np.tile(np.arange(class_count), len(regions)))),
        ignored=(record.ignored | is_region)[rows],
        crowds=(record.crowds | is_region)[rows],
        areas=record.areas[rows],
    )


def note_similar_names(names: Sequence[str], scan_report: ScanReport) -> None:
    """Report the classes whose names differ only in case or spacing. They are most likely typing mistakes."""
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name)).casefold()].append(name)
    for similar in spellings.values():
        if len(similar) > 1:
            repair = "Class names that differ only in case or spacing are separate classes"
            scan_report.note(repair, ", ".join(map(repr, similar)))


def as_single_class(dataset: Dataset) -> Dataset:
    """Return the dataset with every object in class 0."""
    splits = {
        split: [dataclasses.replace(record, classes=np.zeros_like(record.classes)) for record in records]
        for split, records in dataset.splits.items()
    }
    return dataclasses.replace(dataset, names=SINGLE_CLASS, splits=splits, category_ids=(0,))


def is_numbered(names: Sequence[str]) -> bool:
    """Tell whether these are the placeholders that classes with no names get."""
    return tuple(names) == numbered_names(len(names))


def same_classes(first: Sequence[str], second: Sequence[str]) -> dict[int, int]:
    """Map class ids of `first` to those of `second`, by name. Case, '_' and '-' make no difference."""
    if len(first) == len(second) and (tuple(first) == tuple(second) or is_numbered(first) or is_numbered(second)):
        return {class_id: class_id for class_id in range(len(first))}
    exact_ids = {name: class_id for class_id, name in enumerate(second)}
    loose_ids = {_loose_name(name): class_id for class_id, name in enumerate(second)}
    mapping = {}
    for class_id, name in enumerate(first):
        if name in exact_ids:
            mapping[class_id] = exact_ids[name]
        elif _loose_name(name) in loose_ids:
            mapping[class_id] = loose_ids[_loose_name(name)]
    return mapping


def _loose_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()


def match_classes(model_names: Sequence[str], dataset_names: Sequence[str]) -> dict[int, int]:
    """Map the model's class ids to the dataset's. One list of names must hold all of the other."""
    mapping = same_classes(model_names, dataset_names)
    matched_ids = set(mapping.values())
    is_one_to_one = len(matched_ids) == len(mapping)
    if not is_one_to_one or len(mapping) < min(len(model_names), len(dataset_names)):
        raise IoULabError(
            f"the model's classes do not match the dataset's by name. Model: {', '.join(model_names)}. "
            f"Dataset: {', '.join(dataset_names)}. Give the dataset the model's names, or ignore classes with "
            "--single-cls."
        )
    unknown = [name for class_id, name in enumerate(dataset_names) if class_id not in matched_ids]
    if unknown:
        log.warning("The model does not know these classes, whose objects count as missed: %s.", ", ".join(unknown))
    return mapping
