"""Copies of a dataset whose labels are spoilt on purpose, by seeded chance."""

import dataclasses
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from harness import ROOT

sys.path.insert(0, str(ROOT))

from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.yolo import yolo_text
from ioulab.utils.boxes import Floats

LOOSE_GROWTH = (1.35, 1.8)  # of the width and of the height, which leaves an IoU of 0.31 to 0.55
LOOSE_IOU = 0.6  # the most that may be left once the image's edges have cut the box
EMPTY_OVERLAP = 0.1  # the most of an invented box that may lie on labelled objects


@dataclass(frozen=True)
class Planted:
    """Holds one planted error."""

    image: str
    kind: str
    box: list[float]  # the deleted label, or else the label as it now stands


def with_planted_errors(dataset: Dataset, count: int, seed: int) -> tuple[Dataset, list[Planted]]:
    """Spoil labels that are drawn evenly from all splits, at most one in an image. The kinds take turns."""
    rng = np.random.default_rng(seed)
    kinds = [kind for kind in SPOILERS if kind != "wrong class" or len(dataset.names) > 1]
    records = [record for split_records in dataset.splits.values() for record in split_records]
    labels = [(record, index) for record in records for index in range(len(record.boxes))]
    spoilt: dict[Path, Record] = {}
    planted: list[Planted] = []
    while len(planted) < count:
        record, index = labels[rng.integers(len(labels))]
        kind = kinds[len(planted) % len(kinds)]
        outcome = SPOILERS[kind](record, index, len(dataset.names), rng)
        if outcome is not None and record.path not in spoilt:
            spoilt[record.path], box = outcome
            planted.append(Planted(record.path.name, kind, box.tolist()))
    splits = {name: [spoilt.get(record.path, record) for record in split] for name, split in dataset.splits.items()}
    return dataclasses.replace(dataset, splits=splits), planted


def with_swapped_class(dataset: Dataset, share: float, seed: int) -> Dataset:
    """Give that share of the commonest class's training labels to the next commonest class."""
    rng = np.random.default_rng(seed)
    counts = np.bincount(np.concatenate([record.classes for record in dataset.splits["train"]]))
    commonest, next_commonest = np.argsort(-counts)[:2]
    train = []
    for record in dataset.splits["train"]:
        is_swapped = (record.classes == commonest) & (rng.random(len(record.classes)) < share)
        train.append(dataclasses.replace(record, classes=np.where(is_swapped, next_commonest, record.classes)))
    return dataclasses.replace(dataset, splits=dataset.splits | {"train": train})


def write_copy(dataset: Dataset, folder: Path, planted: list[Planted] | None = None) -> None:
    """Write the dataset in YOLO's layout, with the planted errors in planted.json beside its folder."""
    for split, records in dataset.splits.items():
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)
        for record in records:
            shutil.copyfile(record.path, folder / "images" / split / record.path.name)
            text = yolo_text(record.boxes, record.classes, record.size)
            (folder / "labels" / split / f"{record.path.stem}.txt").write_text(text)
    data_yaml = {split: f"images/{split}" for split in dataset.splits} | {"names": list(dataset.names)}
    (folder / "data.yaml").write_text(yaml.safe_dump(data_yaml))
    if planted:
        (folder.parent / "planted.json").write_text(json.dumps([dataclasses.asdict(error) for error in planted]))


Outcome = tuple[Record, Floats] | None  # the spoilt record and the error's box; None where the error does not fit


def _delete(record: Record, index: int, class_count: int, rng: np.random.Generator) -> Outcome:
    boxes = np.delete(record.boxes, index, axis=0)
    return dataclasses.replace(record, boxes=boxes, classes=np.delete(record.classes, index)), record.boxes[index]


def _relabel(record: Record, index: int, class_count: int, rng: np.random.Generator) -> Outcome:
    classes = record.classes.copy()
    classes[index] = (classes[index] + rng.integers(1, class_count)) % class_count
    return dataclasses.replace(record, classes=classes), record.boxes[index]


def _loosen(record: Record, index: int, class_count: int, rng: np.random.Generator) -> Outcome:
    box = record.boxes[index]
    size = box[2:] - box[:2]
    growth = size * (rng.uniform(*LOOSE_GROWTH, 2) - 1)
    before = growth * rng.random(2)
    loose = np.concatenate([box[:2] - before, box[2:] + growth - before]).clip(0, np.tile(record.size, 2))
    if size.prod() / (loose[2:] - loose[:2]).prod() > LOOSE_IOU:
        return None
    boxes = record.boxes.copy()
    boxes[index] = loose
    return dataclasses.replace(record, boxes=boxes), loose


def _invent(record: Record, index: int, class_count: int, rng: np.random.Generator) -> Outcome:
    size = record.boxes[index, 2:] - record.boxes[index, :2]
    corner = rng.random(2) * (record.size - size)
    box = np.concatenate([corner, corner + size])
    overlaps = (np.minimum(box[2:], record.boxes[:, 2:]) - np.maximum(box[:2], record.boxes[:, :2])).clip(0)
    if overlaps.prod(axis=1).sum() > EMPTY_OVERLAP * size.prod():
        return None
    boxes = np.vstack([record.boxes, box])
    return dataclasses.replace(record, boxes=boxes, classes=np.append(record.classes, record.classes[index])), box


SPOILERS = {"missing": _delete, "wrong class": _relabel, "loose box": _loosen, "nothing there": _invent}
