"""A dataset in memory, whatever format it came from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ioulab.utils.boxes import Flags, Floats, Ints, Size

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    path: Path
    size: Size  # upright
    boxes: Floats  # (n, 4) pixel xyxy
    classes: Ints  # (n,)
    ignored: Flags  # (n,) neither trained on nor scored
    areas: Floats  # (n,) what COCO's size ranges go by
    id: int | str | None = None  # the dataset's own, where its format has one

    def objects(self) -> tuple[Floats, Ints]:
        """The boxes and classes that count."""
        return self.boxes[~self.ignored], self.classes[~self.ignored]


@dataclass(frozen=True)
class Dataset:
    source: Path
    names: tuple[str, ...]
    splits: dict[str, list[Record]]
    category_ids: tuple[int, ...]  # each class's id in COCO files
