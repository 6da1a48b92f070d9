"""What reading a dataset found: faults that stop a run, and repairs that are reported."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.datasets.records import Record
from ioulab.errors import IoULabError
from ioulab.utils import boxes as box_ops
from ioulab.utils.boxes import Floats, Size

log = logging.getLogger(__name__)
ROUNDING = 0.5  # pixels past the edge that are no one's mistake
OVERHANG_LIMIT = 0.25  # of the image's side; past it, the numbers probably mean something else
BOXES_LIMIT = 100_000  # per image
PLACES_SHOWN = 3


class Findings:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.repairs: defaultdict[str, list[str]] = defaultdict(list)  # what was done, to where

    def note(self, repair: str, place: object) -> None:
        self.repairs[repair].append(str(place))

    def settle(self) -> None:
        """Stop at a fault, or else report the repairs."""
        if self.faults:
            others = f" ({len(self.faults) - 1:,} more files have faults.)" if len(self.faults) > 1 else ""
            raise IoULabError(self.faults[0] + others)
        for repair, places in self.repairs.items():
            more = "; ..." if len(places) > PLACES_SHOWN else ""
            log.warning("%s (%s): %s%s", repair, f"{len(places):,}", "; ".join(places[:PLACES_SHOWN]), more)

    def record(self, image: Path, size: Size, boxes: Floats, classes: Sequence[int], places: Sequence[str]) -> Record:
        """A record with its boxes checked and repaired. `places` says where each box is written."""
        if len(boxes) > BOXES_LIMIT:
            raise IoULabError(f"{places[BOXES_LIMIT]}: past the limit of {BOXES_LIMIT:,} boxes in one image.")
        inside = box_ops.clip(boxes, size)
        overhang, has_area = np.abs(boxes - inside), (box_ops.sizes(boxes) > 0).all(axis=1)
        lost = (overhang > OVERHANG_LIMIT * np.array(size * 2)).any(axis=1) | (box_ops.areas(inside) == 0) & has_area
        for index in np.flatnonzero(lost | (box_ops.sizes(boxes) < 0).any(axis=1)):
            shown = ", ".join(f"{value:.0f}" for value in boxes[index])
            problem = f"lies far outside the {size[0]} x {size[1]} image" if lost[index] else "has a negative size"
            raise IoULabError(f"{places[index]}: the box with corners {shown} {problem}. Correct or remove it.")
        first_seen: dict[object, int] = {}
        kept = []
        for index, (box, clipped) in enumerate(zip(boxes.tolist(), (overhang > ROUNDING).any(axis=1), strict=True)):
            if not has_area[index]:
                self.note("Boxes with no area were left out", places[index])
            elif first_seen.setdefault((classes[index], *box), index) != index:
                self.note("Duplicate boxes were left out", places[index])
            else:
                kept.append(index)
                if clipped:
                    self.note("Boxes over the image's edge were clipped", places[index])
        inside = inside[kept]
        return Record(
            image, size, inside, np.array(classes, int)[kept], np.zeros(len(kept), bool), box_ops.areas(inside)
        )
