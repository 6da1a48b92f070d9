"""What the labels say of a reading of another tool's file. A detector's best boxes lie on objects of their class."""

from collections.abc import Sequence

import numpy as np

from ioulab.datasets.coco import BOX_FORM
from ioulab.datasets.records import Record
from ioulab.errors import IoULabError
from ioulab.evaluation.matching import MATCH_IOU
from ioulab.evaluation.results_file import ResultsFile
from ioulab.utils.boxes import Floats, Ints, from_cxcywh, pairwise_iou

SAMPLED_BOXES = 3000
BOXES_PER_IMAGE = 100
LEAST_BOXES = 8  # fewer prove nothing
# A fit is the boxes' mean IoU with the objects nearest to them.
CLEARLY_BETTER = 0.1
GOOD_FIT = 0.7  # it is believed even if other images fit as well, as those of a fixed camera may
CHANCE_TRIALS = 5
CLASS_ODDS = 3  # classes are in another order if that puts this many times more boxes right


class ConfidentBoxes:
    """This holds a sample of the file's best boxes: in each image, as many as it has objects."""

    def __init__(self, results: ResultsFile, records: Sequence[Record], images: Ints) -> None:
        """`images` has each detection's index into `records`."""
        self.results = results
        self.records: list[Record] = []
        self.rows: list[Ints] = []  # of the file, for each of `self.records`
        self.count = 0
        order = np.lexsort((-results.scores, images))
        starts = np.searchsorted(images[order], range(len(records) + 1))
        for index in np.random.default_rng(0).permutation(len(records)):
            record = records[index]
            rows = order[starts[index] : starts[index + 1]][: min(len(record.boxes), BOXES_PER_IMAGE)]
            if len(rows) and self.count < SAMPLED_BOXES:
                self.records.append(record)
                self.rows.append(rows)
                self.count += len(rows)

    def _ious(self, boxes: Floats, records: Sequence[Record]) -> list[Floats]:
        return [pairwise_iou(boxes[rows], record.boxes) for rows, record in zip(self.rows, records, strict=True)]

    def _fit(self, boxes: Floats, records: Sequence[Record]) -> float:
        return float(np.concatenate([iou.max(axis=1) for iou in self._ious(boxes, records)]).mean())

    def check_box_form(self) -> None:
        """Raise if the boxes fit the objects far better as corners, or as centres and sizes."""
        if not self.count:
            return
        results = self.results
        least_fit = max(self._fit(results.boxes, self.records) + CLEARLY_BETTER, MATCH_IOU)
        forms = {"[x1, y1, x2, y2]": results.xywh, "[centre x, centre y, width, height]": from_cxcywh(results.xywh)}
        for form, boxes in forms.items():
            if self._fit(boxes, self.records) > least_fit:
                raise IoULabError(f"{results.path}: the boxes look like {form}. {BOX_FORM}.")

    def fault_in_places(self) -> str | None:
        """Say so if the boxes fit their own images' objects no better than those of other images."""
        if self.count < LEAST_BOXES:
            return None
        boxes = self.results.boxes
        fit = self._fit(boxes, self.records)
        shifts = range(1, len(self.records))[:CHANCE_TRIALS]
        by_chance = [self._fit(boxes, self.records[shift:] + self.records[:shift]) for shift in shifts]
        chance = sum(by_chance) / max(len(by_chance), 1)
        if fit > min(chance + CLEARLY_BETTER, GOOD_FIT):
            return None
        return (
            f"its best boxes lie on objects little more than by chance (mean IoU {fit:.2f}, and {chance:.2f} on other "
            "images). Its image ids may be those of another copy of the dataset, or its boxes those of resized images"
        )

    def fault_in_classes(self, classes: Ints, names: Sequence[str]) -> str | None:
        """Say so if the boxes would have their objects' classes far more often with the classes in another order."""
        from scipy.optimize import linear_sum_assignment  # slow to import

        pairs = self._classes_of_hits(classes)
        present, indices = np.unique(pairs, return_inverse=True)
        counts = np.zeros((len(present), len(present)), np.int32)  # by the box's class, and its object's
        np.add.at(counts, tuple(indices.reshape(-1, 2).T), 1)
        given, better = linear_sum_assignment(counts, maximize=True)
        moved = given[given != better]
        if counts[moved, better[moved]].sum() < LEAST_BOXES + CLASS_ODDS * counts[moved, moved].sum():
            return None
        worst = moved[counts[moved, better[moved]].argmax()]
        return (
            f"its classes seem to be in another order than the dataset's: {counts[worst, better[worst]]} of its best "
            f"boxes for '{names[present[worst]]}' lie on '{names[present[better[worst]]]}', and {counts[worst, worst]} "
            'on their own class. Give each detection the right "category_name"'
        )

    def _classes_of_hits(self, classes: Ints) -> Ints:
        """Return the (n, 2) classes of each box that lies on an object, and of that object."""
        pairs = [np.zeros((0, 2), int)]
        for rows, record, iou in zip(
            self.rows, self.records, self._ious(self.results.boxes, self.records), strict=True
        ):
            is_hit = (iou.max(axis=1) >= MATCH_IOU) & (classes[rows] >= 0)
            pairs.append(np.column_stack((classes[rows], record.classes[iou.argmax(axis=1)]))[is_hit])
        return np.concatenate(pairs)
