"""COCO's matching and its twelve figures, by hotcoco."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np

from ioulab.datasets.records import Record, image_ids
from ioulab.utils.boxes import Detections, Flags, Floats, Ints, to_xywh

COCO_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
COCO_DETECTIONS = 100  # per image and class
THRESHOLDS = 10  # of IoU, from 0.5 to 0.95
RECALLS = 101  # at which the precision is read
AT_IOU_50, AT_IOU_75 = 0, 5
CLASSES_AT_ONCE = 200  # hotcoco's tables take 0.4 MB a class
SIZES = (1, 2, 3)  # small, medium and large, after all
MATCH_IOU = 0.5  # of every figure that is not COCO's
# COCO ignores an object outside the size range, and what matches it by plain IoU: VOC's rule for `difficult`.
BEYOND_ALL_SIZES = 1e11
ERROR_TYPES = {
    "Loc": "localisation",
    "Cls": "class",
    "Both": "class and place",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


@dataclass(frozen=True)
class Table:
    """Objects or detections of a whole split, a row each, in image order."""

    images: Ints
    classes: Ints
    boxes: Floats

    @classmethod
    def join(cls, parts: Sequence[Record] | Sequence[Detections]) -> "Table":
        images = np.repeat(np.arange(len(parts)), [len(part.boxes) for part in parts])
        classes, boxes = [part.classes for part in parts], [part.boxes for part in parts]
        return cls(images, np.concatenate(classes), np.concatenate(boxes, dtype=np.float64))


@dataclass(frozen=True)
class Outcomes:
    """The matches at IoU 0.5. A detection that is neither right nor wrong lies on an ignored object."""

    right: Flags  # per detection
    wrong: Flags  # per detection
    finder_scores: Floats  # per object: the score of the detection that found it, or 0


@dataclass(frozen=True)
class Ranking:
    """The scored detections of one class, best first, and how each fares at each of COCO's IoU thresholds."""

    images: Ints  # (detections,)
    scores: Floats
    right: Flags  # (thresholds, detections)
    ignored: Flags  # (thresholds, detections)
    object_images: Ints  # (objects,) of those that count
    image_count: int  # of the split


class Matching:
    def __init__(
        self, records: Sequence[Record], found: Sequence[Detections], class_count: int, tiles: int = 1
    ) -> None:
        """COCO's limit on detections is raised in step with the most `tiles` that an image was cut into."""
        self.records, self.found, self.class_count = records, found, class_count
        self.objects, self.detections = Table.join(records), Table.join(found)
        self.ignored = np.concatenate([record.ignored for record in records])
        self.scores = np.concatenate([of_image.scores for of_image in found], dtype=np.float64)
        self.detection_limit = COCO_DETECTIONS * tiles
        self.scored_classes = np.unique(self.objects.classes[~self.ignored])  # no other class has an AP
        self._image_ranks = np.argsort(np.argsort(image_ids(records)))  # COCO orders equal scores by image id
        self._areas = np.where(self.ignored, BEYOND_ALL_SIZES, np.concatenate([record.areas for record in records]))
        self._crowds = np.concatenate([record.crowds for record in records])

        count = len(self.scored_classes)
        # Each is -1 where a class has no object of that size.
        self.precision = np.empty((THRESHOLDS, RECALLS, count))  # for objects of all sizes
        self._ap_by_size = np.empty((count, 1 + len(SIZES)))
        self._recall = np.empty((THRESHOLDS, count, 1 + len(SIZES), 3))  # at 1, 10 and 100 detections
        right, wrong = np.zeros((2, len(self.scores)), bool)
        self.outcomes = Outcomes(right, wrong, np.zeros(len(self.ignored)))
        for places, object_rows, detection_rows in self._groups(self.scored_classes):
            self._note_precision(self._match(object_rows, detection_rows), places)
        for _, object_rows, detection_rows in self._groups(np.setdiff1d(self.detections.classes, self.scored_classes)):
            self._match(object_rows, detection_rows)

    def _groups(self, classes: Ints) -> Iterator[tuple[slice, Ints, Ints]]:
        """Yields a few of the classes at a time: their places in `classes`, their objects and their detections."""
        for start in range(0, len(classes), CLASSES_AT_ONCE):
            places = slice(start, start + CLASSES_AT_ONCE)
            object_rows = np.flatnonzero(np.isin(self.objects.classes, classes[places]))
            detection_rows = np.flatnonzero(np.isin(self.detections.classes, classes[places]))
            yield places, object_rows, detection_rows

    def _pose(self, object_rows: Ints, detection_rows: Ints, renumbered: Ints | None = None) -> hotcoco.COCOeval:
        """Hands those rows to hotcoco, with only the images and classes that they name. Their ids count from 1."""
        objects, detections = self.objects, self.detections
        object_images = self._image_ranks[objects.images[object_rows]]
        detection_images = self._image_ranks[detections.images[detection_rows]]
        object_classes, detection_classes = objects.classes[object_rows], detections.classes[detection_rows]
        if renumbered is not None:
            object_classes, detection_classes = renumbered[object_classes], renumbered[detection_classes]
        truth = hotcoco.COCO.from_arrays(
            [{"id": number} for number in np.union1d(object_images, detection_images).tolist()],
            [{"id": number, "name": str(number)} for number in np.union1d(object_classes, detection_classes).tolist()],
            object_images,
            object_classes,
            to_xywh(objects.boxes[object_rows]),
            area=self._areas[object_rows],
            iscrowd=self._crowds[object_rows],
        )
        boxes = to_xywh(detections.boxes[detection_rows])
        rows = np.column_stack((detection_images, boxes, self.scores[detection_rows], detection_classes))
        evaluation = hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")
        evaluation.params.max_dets = [1, 10, self.detection_limit]
        return evaluation

    def _match(self, object_rows: Ints, detection_rows: Ints) -> hotcoco.COCOeval:
        """Matches those rows, and fills in their outcomes."""
        coco = self._pose(object_rows, detection_rows)
        coco.evaluate()
        diagnosis = coco.image_diagnostics(MATCH_IOU, score_thr=1.0)
        status, finders = diagnosis["dt_status"], diagnosis["gt_match"]
        verdicts = np.array([status.get(number, "") for number in range(1, len(detection_rows) + 1)], str)
        finder_ids = [finders.get(number, 0) for number in range(1, len(object_rows) + 1)]
        self.outcomes.right[detection_rows] = verdicts == "tp"
        self.outcomes.wrong[detection_rows] = verdicts == "fp"
        self.outcomes.finder_scores[object_rows] = np.append(0, self.scores[detection_rows])[finder_ids]
        return coco

    def _note_precision(self, coco: hotcoco.COCOeval, places: slice) -> None:
        coco.accumulate()
        tables = coco.eval or {}
        precision = np.asarray(tables["precision"])[..., -1]  # (thresholds, recalls, classes, sizes)
        self.precision[..., places] = precision[..., 0]
        self._ap_by_size[places] = precision.mean(axis=(0, 1))
        self._recall[:, places] = tables["recall"]

    def coco_figures(self) -> dict[str, float]:
        """A figure is -1 where the split has no object of that size, as COCO writes it."""
        precision, recall = self.precision, self._recall
        parts = [precision, precision[AT_IOU_50], precision[AT_IOU_75], *(self._ap_by_size[:, size] for size in SIZES)]
        parts += [*(recall[..., 0, limit] for limit in range(3)), *(recall[..., size, -1] for size in SIZES)]
        means = [float(part[part >= 0].mean()) if (part >= 0).any() else -1.0 for part in parts]
        return dict(zip(COCO_KEYS, means, strict=True))

    def rankings(self) -> Iterator[Ranking]:
        """Yields one for each scored class. They are matched in turn, as hotcoco hands over Python lists."""
        object_rows = _rows_by_class(self.objects.classes, self.scored_classes)
        detection_rows = _rows_by_class(self.detections.classes, self.scored_classes)
        for objects, detections in zip(object_rows, detection_rows, strict=True):
            parts = self._matches_by_image(objects, detections) if len(detections) else []
            rows = detections[[number - 1 for part in parts for number in part["dtIds"]]]
            order = np.argsort(-self.scores[rows], kind="stable")
            matched, ignored = (
                np.hstack([np.zeros((THRESHOLDS, 0), bool), *(part[key] for part in parts)])[:, order]
                for key in ("dtMatched", "dtIgnore")
            )
            rows = rows[order]
            yield Ranking(
                self.detections.images[rows],
                self.scores[rows],
                matched & ~ignored,
                ignored,
                self.objects.images[objects[~self.ignored[objects]]],
                len(self.records),
            )

    def _matches_by_image(self, object_rows: Ints, detection_rows: Ints) -> list[dict[str, Any]]:
        coco = self._pose(object_rows, detection_rows)
        coco.params.area_rng, coco.params.area_rng_lbl = coco.params.area_rng[:1], ["all"]
        coco.evaluate()
        return sorted((part for part in coco.eval_imgs if part and part["dtIds"]), key=lambda part: part["image_id"])

    def confusion(self, confidence: float, classes: Sequence[int]) -> Ints:
        """Returns (true, predicted) counts of those classes, then of all others together, then of the background."""
        others, background = len(classes), len(classes) + 1
        renumbered = np.full(self.class_count, others)
        renumbered[list(classes)] = range(len(classes))
        found = self._counted(renumbered).confusion_matrix(MATCH_IOU, len(self.scores) + 1, confidence)
        places = [*found["cat_ids"], background]
        counts = np.zeros((background + 1, background + 1), int)
        counts[np.ix_(places, places)] = found["matrix"]
        return counts

    def error_costs(self) -> dict[str, float]:
        """Returns the AP50 that mending each type of error alone would gain, by TIDE's definitions."""
        coco = self._counted()
        coco.evaluate()
        gains = coco.tide_errors(MATCH_IOU)["delta_ap"]
        return {name: float(gains[key]) for key, name in ERROR_TYPES.items()}

    def _counted(self, renumbered: Ints | None = None) -> hotcoco.COCOeval:
        """Poses all but the ignored objects and what lies on them."""
        detection_rows = np.flatnonzero(self.outcomes.right | self.outcomes.wrong)
        return self._pose(np.flatnonzero(~self.ignored), detection_rows, renumbered)


def _rows_by_class(classes: Ints, wanted: Ints) -> list[Ints]:
    order = np.argsort(classes, kind="stable")
    starts, ends = (np.searchsorted(classes[order], bound) for bound in (wanted, wanted + 1))
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]
