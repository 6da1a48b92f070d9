"""Remembering which images a run held out of a dataset with no val split, and finding them again."""

import dataclasses
import filecmp
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ioulab.checkpoints.metadata import ModelMeta
from ioulab.datasets.file_names import photo_name
from ioulab.datasets.likeness import relative_boxes
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.split_names import split_mentioned_by
from ioulab.datasets.splits import hold_out, hold_out_ungrouped
from ioulab.errors import IoULabError

log = logging.getLogger(__name__)
Divider = Callable[[Dataset], Dataset]  # it makes a val split from the train split
VAL_IMAGES = "val_images.txt"
DIGEST_BYTES = 6
LEAST_SHARE_IN_A_PART = 0.1  # a part of a run's dataset has about twice this share of held-out images


class _Mark(NamedTuple):
    """These digests identify an image, and tell nothing about it. Models store them, so they must not change."""

    path: str  # below the folder that holds all the dataset's images
    name: str  # with no suffix
    boxes: str  # empty if it has none


class Trained(NamedTuple):
    """This is a checkpoint or an export, and what it says of its training."""

    path: Path
    meta: ModelMeta

    def with_own_val(self, dataset: Dataset) -> Dataset:
        """Return the dataset with the val split that this model's run held out of it, or else with a new one."""
        return with_unseen_val(dataset, [self]) or with_held_out_val(dataset)


def with_held_out_val(dataset: Dataset) -> Dataset:
    """Return the dataset with a val split that is taken out of its train split."""
    return _divided(dataset, *hold_out(dataset.splits["train"]))


def with_ungrouped_val(dataset: Dataset) -> Dataset:
    """Return the dataset with the val split that releases before 0.3.0 took out of its train split."""
    return _divided(dataset, *hold_out_ungrouped(dataset.splits["train"]))


def held_out_marks(dataset: Dataset) -> tuple[str, ...]:
    """Return what a model stores of the held-out images, which is nothing if the dataset has its own val split."""
    if not dataset.held_out:
        return ()
    val = dataset.splits["val"]
    marks = _marks([*val, *dataset.splits["train"]])[: len(val)]
    return tuple(dict.fromkeys(":".join(mark) for mark in marks))


def with_stored_val(dataset: Dataset, stored_marks: Sequence[str] | None) -> Dataset:
    """Return the dataset with the val split that a stored run had. Releases before 0.3.0 stored no marks."""
    found = _find(_parsed(stored_marks or ()), _marks(dataset.splits["train"]))
    return _holding_out(dataset, found) if found else with_ungrouped_val(dataset)


def with_unseen_val(dataset: Dataset, models: Sequence[Trained]) -> Dataset | None:
    """Return the dataset with the val split that the models' runs held out, or None if none was trained on it."""
    held_out = [found for model in models if (found := _held_out_by(model, dataset))]
    if not held_out:
        return None
    unseen = set.intersection(*held_out)
    if not unseen:
        raise IoULabError(
            f"each image of {dataset.source} trained one of these models. Score them one by one, or on other data."
        )
    subject = "The model was" if len(models) == 1 else "Models were"
    log.info("%s trained on this dataset, so only the images that training held out are unseen.", subject)
    return _holding_out(dataset, unseen)


def _divided(dataset: Dataset, train: list[Record], val: list[Record]) -> Dataset:
    log.info("The dataset has no val split: %d of its %d images are held out as one.", len(val), len(train) + len(val))
    other_splits = {split: records for split, records in dataset.splits.items() if split != "train"}
    return dataclasses.replace(dataset, splits={"train": train, "val": val} | other_splits, held_out=True)


def _holding_out(dataset: Dataset, indices: set[int]) -> Dataset:
    records = dataset.splits["train"]
    train = [record for index, record in enumerate(records) if index not in indices]
    return _divided(dataset, train, [records[index] for index in sorted(indices)])


def _held_out_by(model: Trained, dataset: Dataset) -> set[int]:
    """Return the indices of the images that the model's run held out, or none if it trained on another dataset."""
    trained_on = model.meta.data.resolve() if model.meta.data else None
    is_same_place = dataset.source.resolve() == trained_on
    if model.meta.held_out is None:
        found = _held_out_by_earlier_release(model, dataset, is_same_place)
        may_overlap = is_same_place
    else:
        stored = _parsed(model.meta.held_out)
        marks = _marks(dataset.splits["train"])
        # Other datasets have the same file names, but not the same boxes.
        labelled = {(mark.name, mark.boxes) for mark in stored if mark.boxes}
        certain = {index for index, mark in enumerate(marks) if (mark.name, mark.boxes) in labelled}
        is_subfolder = bool(stored) and _is_among_training_folders(dataset.source.resolve(), trained_on)
        is_part = is_subfolder or len(certain) >= LEAST_SHARE_IN_A_PART * len(marks)
        if is_same_place or _has_most("boxes", stored, marks):
            found = _find(stored, marks)
        elif is_part:  # a name alone may be that of a held-out image in another part
            found = certain
        else:
            found = _find(stored, marks) if certain and _has_most("name", stored, marks) else set()
        may_overlap = is_same_place or is_subfolder or bool(certain)
    if may_overlap and not found:
        log.warning(
            "%s may have trained on some of these images, and which ones cannot be told. Its scores may be too high.",
            model.path,
        )
    return found


def _is_among_training_folders(folder: Path, trained_on: Path | None) -> bool:
    if trained_on is None or trained_on not in folder.parents:
        return False
    return split_mentioned_by(folder.relative_to(trained_on).parts) != "test"


def _has_most(field: str, stored: Sequence[_Mark], marks: Sequence[_Mark]) -> bool:
    """Tell whether the marks have most of the values that the stored ones have in that field."""
    wanted = {getattr(mark, field) for mark in stored} - {""}
    return 2 * len(wanted & {getattr(mark, field) for mark in marks}) > len(wanted)


def _held_out_by_earlier_release(model: Trained, dataset: Dataset, is_same_place: bool) -> set[int]:
    """Go by the run's list of held-out images or, if the model has been parted from it, by that release's rule."""
    if model.meta.data is None:
        return set()
    records = dataset.splits["train"]
    was_moved = PureWindowsPath(model.meta.data).name == dataset.source.name and model.meta.names == dataset.names
    listed = _listed_images(model.path)
    if listed is None:
        return _by_ungrouped_rule(records) if is_same_place or was_moved else set()
    found = _find_listed(listed, records)
    is_same_data = is_same_place or was_moved or (found and found == _by_ungrouped_rule(records))
    return found if is_same_data else set()


def _by_ungrouped_rule(records: Sequence[Record]) -> set[int]:
    if sum(not record.ignored.all() for record in records) < 2:
        return set()
    _, val = hold_out_ungrouped(records)
    val_paths = {record.path for record in val}
    return {index for index, record in enumerate(records) if record.path in val_paths}


def _listed_images(checkpoint: Path) -> list[PureWindowsPath] | None:
    """Return the held-out images that the checkpoint's run lists. A study's winner is a copy of one run's last.pt."""
    folder = checkpoint.absolute().parent
    runs = [folder.parent] if folder.name == "weights" else []
    runs += [last.parents[1] for last in folder.glob("runs/*/weights/last.pt") if filecmp.cmp(last, checkpoint)]
    for run in runs:
        if (run / VAL_IMAGES).is_file():
            lines = (run / VAL_IMAGES).read_text(encoding="utf-8", errors="surrogateescape").splitlines()
            return list(map(PureWindowsPath, lines))  # it reads both kinds of slash
        if (run / "opt.yaml").is_file():  # the run's dataset had a val split
            return []
    return None


def _find_listed(listed: Sequence[PureWindowsPath], records: Sequence[Record]) -> set[int]:
    """Return the records whose paths end like the listed ones, with as many folders as it takes to tell them apart."""
    paths = [record.path.with_suffix("").parts for record in records]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    endings = {(*path.parent.parts, path.stem)[-depth:] for path in listed}
    return {index for index, parts in enumerate(paths) if parts[-depth:] in endings}


def _marks(records: Sequence[Record]) -> list[_Mark]:
    folders = {record.path.parent.parts for record in records}
    shared_depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    marks = []
    for record in records:
        relative_path = "/".join(record.path.parts[shared_depth:])
        percentages = sorted((100 * relative_boxes(record) + 0.501).astype(int).tolist())  # no tie at a half
        boxes = _digest(str(percentages)) if percentages else ""
        marks.append(_Mark(_digest(relative_path), _digest(photo_name(record.path)), boxes))
    return marks


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:DIGEST_BYTES].hex()


def _parsed(stored_marks: Sequence[str]) -> list[_Mark]:
    return [_Mark(*text.split(":")) for text in stored_marks]


def _find(stored: Sequence[_Mark], marks: Sequence[_Mark]) -> set[int]:
    """Return the indices of the marks that the stored ones stand for. Each key is tried on what the last one missed.

    So an image is found after it was moved or saved in another format, and after either its name or its boxes changed.
    """
    found = set()
    for key in (attrgetter("path", "boxes"), attrgetter("name", "boxes"), *map(attrgetter, ("boxes", "path", "name"))):
        by_key = defaultdict(list)
        for index, mark in enumerate(marks):
            by_key[key(mark)].append(index)
        by_key.pop("", None)
        held_out_paths = defaultdict(set)
        for mark in stored:
            held_out_paths[key(mark)].add(mark.path)
        missed = []
        for mark in stored:
            matches = by_key.get(key(mark), [])
            # If more images match than were held out, one of them may be a training image.
            if matches and len({marks[index].path for index in matches}) <= len(held_out_paths[key(mark)]):
                found.update(matches)
            else:
                missed.append(mark)
        stored = missed
    return found
