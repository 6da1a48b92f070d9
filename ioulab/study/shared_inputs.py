"""What a study reads once and hands to its workers, so that every run gets the same."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path

from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record
from ioulab.evaluation.predictions import align_classes
from ioulab.imaging.letterbox import InputGeometry
from ioulab.study.code import Code
from ioulab.system.files import write_atomically
from ioulab.training.spec import RunSettings


@dataclass(frozen=True)
class TestSplit:
    """Holds a dataset's test split, and the dataset's number for each of the model's classes."""

    dataset: Dataset
    classes: dict[int, int]

    @classmethod
    def read(cls, settings: RunSettings, names: tuple[str, ...]) -> TestSplit:
        """Read the test split for a model with those classes."""
        dataset = load_dataset(Path(settings.data), ("test",), settings.skip_bad)
        dataset, (classes,) = align_classes(dataset, [names], settings.single_cls)
        return cls(dataset, classes)


@dataclass(frozen=True)
class SharedInputs:
    """Holds what a study began with. Workers get the labels from here, so that no later edit reaches a run."""

    dataset: Dataset
    test_split: TestSplit | None
    code: Code
    packed_images: dict[InputGeometry, Path]  # empty if the images do not fit in memory
    image_stamps: dict[Path, tuple[int, int]]  # of the images that each run reads from their own files

    @classmethod
    def of(
        cls, dataset: Dataset, test_split: TestSplit | None, code: Code, packed_images: dict[InputGeometry, Path]
    ) -> SharedInputs:
        """Gather the inputs, and note the state of the images that are not packed."""
        records = [] if packed_images else all_records(dataset)
        if test_split:
            records += test_split.dataset.splits["test"]
        return cls(dataset, test_split, code, packed_images, {record.path: _stamp(record.path) for record in records})

    @classmethod
    def read(cls, path: Path) -> SharedInputs:
        """Read what the study's own process has just written."""
        inputs: SharedInputs = pickle.loads(path.read_bytes())
        return inputs

    def write(self, path: Path) -> None:
        """Write the inputs for workers in other processes."""
        write_atomically(path, pickle.dumps(self))

    def changed_image(self) -> Path | None:
        """Return an image that has been edited or removed since the study began, if there is one."""
        stamps = self.image_stamps
        return next((path for path in stamps if not path.exists() or _stamp(path) != stamps[path]), None)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def all_records(dataset: Dataset) -> list[Record]:
    """Return the train and val images, in the order in which a study packs them."""
    return [*dataset.splits["train"], *dataset.splits["val"]]
