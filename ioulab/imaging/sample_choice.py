"""Choosing the images of a sample sheet, so that it shows every class."""

from collections.abc import Sequence

import numpy as np

from ioulab.utils.boxes import Ints

SHEET_IMAGES = 16
MOST_SHEET_IMAGES = 64


def choose_samples(image_classes: Sequence[Ints], count: int = SHEET_IMAGES) -> list[int]:
    """Return the indices of `count` images that hold every class, in order. An image is given as its objects' classes.

    Images from all through the list fill the sheet. If the classes need more images, it has up to `MOST_SHEET_IMAGES`.
    """
    chosen = cover_classes(image_classes, MOST_SHEET_IMAGES)
    others = np.delete(np.arange(len(image_classes)), chosen)
    missing = max(min(count - len(chosen), len(others)), 0)
    spread = others[np.linspace(0, len(others) - 1, missing).astype(int)]
    return sorted([*chosen, *spread.tolist()])


def cover_classes(image_classes: Sequence[Ints], limit: int) -> list[int]:
    """Return the indices of few images, up to the limit, that together hold every class.

    Each is the image that adds the most classes, and of those the least crowded.
    """
    sparsest_first = np.argsort([len(classes) for classes in image_classes], kind="stable")
    ranks = np.repeat(np.arange(len(image_classes)), [len(image_classes[index]) for index in sparsest_first])
    classes = np.concatenate([np.zeros(0, int), *(image_classes[index] for index in sparsest_first)])
    class_count = classes.max(initial=0) + 1
    ranks, classes = np.divmod(np.unique(ranks * class_count + classes), class_count)  # a class once for each image
    chosen: list[int] = []
    while len(classes) and len(chosen) < limit:
        best = np.bincount(ranks).argmax()
        chosen.append(int(sparsest_first[best]))
        is_unseen = ~np.isin(classes, classes[ranks == best])
        ranks = ranks[is_unseen]
        classes = classes[is_unseen]
    return chosen
