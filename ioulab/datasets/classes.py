"""One list of classes for a dataset whose parts each have their own, and matching a model's classes to it."""

import dataclasses
import logging
import re
from collections.abc import Sequence

import numpy as np

from ioulab.checkpoints.metadata import numbered_names
from ioulab.datasets.dataset_config import DatasetConfig, names_problem
from ioulab.datasets.records import Dataset, Part, Record
from ioulab.errors import IoULabError

log = logging.getLogger(__name__)
SINGLE_CLASS = ("item",)


def dataset_classes(description: DatasetConfig, parts: Sequence[Part]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Names and category ids: those declared, or else COCO's by id, VOC's by name, or mere numbers."""
    ids: dict[str, int] = {}
    for part in reversed(parts):  # val comes after train, and its ids are the ones that predictions need
        ids = dict(zip(part.names or (), part.category_ids or (), strict=False)) | ids
    found = {name for part in parts for name in part.names or ()}
    names = description.names
    if names is None or (found and is_numbered(names)):
        if any(part.names is None for part in parts):
            highest = max(
                (int(one.classes.max()) for part in parts for one in part.records if len(one.classes)), default=0
            )
            log.warning(
                "The classes have no names. Put them in classes.txt, one a line, or under 'names' in a data yaml."
            )
            names = numbered_names(highest + 1)
        else:
            names = tuple(sorted(found, key=lambda name: (ids.get(name, 0), name)))
    for part in parts:
        if part.names and (problem := names_problem(part.names)):
            raise IoULabError(f"{part.origin}: {problem}")
    own_ids = tuple(ids[name] for name in names if name in ids)
    return names, own_ids if len(set(own_ids)) == len(names) else tuple(range(len(names)))


def renumbered(part: Part, names: tuple[str, ...]) -> list[Record]:
    if part.names is None or part.names == names:
        return part.records
    numbers = {name: number for number, name in enumerate(names)}
    table = np.array([numbers.get(name, -1) for name in part.names], int)
    for record in part.records:
        for kind in record.classes[table[record.classes] < 0]:
            raise IoULabError(
                f"{part.origin}: {record.path.name} has the class '{part.names[kind]}', which is not among the "
                f"dataset's names ({', '.join(names)}). Add it there, or correct the label."
            )
    return [dataclasses.replace(record, classes=table[record.classes]) for record in part.records]


def as_single_class(dataset: Dataset) -> Dataset:
    splits = {
        split: [dataclasses.replace(record, classes=np.zeros_like(record.classes)) for record in records]
        for split, records in dataset.splits.items()
    }
    return dataclasses.replace(dataset, names=SINGLE_CLASS, splits=splits, category_ids=(0,))


def is_numbered(names: Sequence[str]) -> bool:
    return tuple(names) == numbered_names(len(names))


def same_classes(first: Sequence[str], second: Sequence[str]) -> dict[int, int]:
    """The number in `second` of each class of `first` that it has. Case, '_' and '-' make no difference."""
    if len(first) == len(second) and (tuple(first) == tuple(second) or is_numbered(first) or is_numbered(second)):
        return {number: number for number in range(len(first))}
    exact, loose = ({spell(name): number for number, name in enumerate(second)} for spell in (str, _loosely))
    return {
        number: exact.get(name, loose[_loosely(name)]) for number, name in enumerate(first) if _loosely(name) in loose
    }


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()


def match_classes(model: Sequence[str], dataset: Sequence[str]) -> dict[int, int]:
    """The dataset's class for each of the model's that it has. One list must hold the other."""
    matches = same_classes(model, dataset)
    if len(set(matches.values())) < max(len(matches), min(len(model), len(dataset))):
        raise IoULabError(
            f"the model's classes do not match the dataset's by name. Model: {', '.join(model)}. "
            f"Dataset: {', '.join(dataset)}. Give them the model's names, or score boxes alone with --single-cls."
        )
    if len(matches) < len(dataset):
        unknown = [name for number, name in enumerate(dataset) if number not in matches.values()]
        log.warning("The model does not know these classes, whose objects count as missed: %s.", ", ".join(unknown))
    return matches
