"""--fraction: training on a share of the training images."""

import dataclasses
import hashlib

from ioulab.datasets.records import Dataset, Record


def images_in_fraction(dataset: Dataset, fraction: float) -> int:
    """Return the number of training images that this share has."""
    return max(round(fraction * len(dataset.splits["train"])), 1)


def with_fraction(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Return the dataset with that share of its training images. With one seed, a larger share holds a smaller one.

    The seed draws the images, so that a study's interval over seeds also covers the luck of that draw. Stored runs
    resume on the images that this gives, so the draw must not change.
    """
    if fraction == 1:
        return dataset
    records = dataset.splits["train"]
    order = sorted(range(len(records)), key=lambda index: _ticket(records[index], seed))
    first_labelled = next((index for index in order if not records[index].ignored.all()), order[0])
    order.remove(first_labelled)  # it goes first, so that the smallest share has an object
    chosen = sorted([first_labelled, *order][: images_in_fraction(dataset, fraction)])
    return dataclasses.replace(dataset, splits=dataset.splits | {"train": [records[index] for index in chosen]})


def _ticket(record: Record, seed: int) -> bytes:
    """Return an image's place in the draw. It depends neither on where the dataset lies nor on NumPy's version."""
    return hashlib.sha256(ascii((seed, record.path.name, record.file_bytes)).encode()).digest()
