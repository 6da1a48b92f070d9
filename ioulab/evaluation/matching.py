"""COCO's matching of detections to objects, and its twelve metrics. hotcoco does the work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from ioulab.datasets.records import Record, image_ids
from ioulab.evaluation.limits import detection_limit, is_crowded
from ioulab.utils.boxes import Detections, Flags, Floats, Ints, to_xywh

COCO_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
MATCH_IOU = 0.5  # for every metric that is not COCO's
CLASSES_AT_ONCE = 200  # hotcoco's tables take 0.4 MB a class
PAIRS_AT_ONCE = 30_000_000  # hotcoco keeps 8 bytes for each pair of an object and a detection in one image

# The axes of COCO's tables.
IOU_THRESHOLDS = 10  # from 0.5 to 0.95
AT_IOU_50 = 0
AT_IOU_75 = 5
RECALL_POINTS = 101  # the precision is read at these recalls, from 0 to 1
SIZE_RANGES = 4
ALL_SIZES, SMALL, MEDIUM, LARGE = range(SIZE_RANGES)
DETECTION_LIMITS = 3
TOP_1, TOP_10, TOP_100 = range(DETECTION_LIMITS)

# COCO ignores an object whose area is in no size range, and any detection that matches it by plain IoU. That is also
# VOC's rule for `difficult`, so ignored objects are given this area.
BEYOND_ALL_SIZES = 1e11
ERROR_TYPES = {  # TIDE's names, and the names that studies store
    "Loc": "localisation",
    "Cls": "class",
    "Both": "class and place",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


@dataclass(frozen=True)
class BoxTable:
    """This holds all objects, or all detections, of a split. Each has one row, and rows are in image order."""

    images: Ints  # the index of the row's image
    classes: Ints
    boxes: Floats  # pixel xyxy

    @classmethod
    def join(cls, images: Sequence[Record] | Sequence[Detections]) -> BoxTable:
        """Return the boxes of all those images in one table."""
        return cls(
            images=np.repeat(np.arange(len(images)), [len(image.boxes) for image in images]),
            classes=np.concatenate([image.classes for image in images]),
            boxes=np.concatenate([image.boxes for image in images], dtype=np.float64),
        )


@dataclass(frozen=True)
class Iou50Matches:
    """These are the true and false positives at IoU 0.5. A detection on an ignored object is neither."""

    tp: Flags  # (detections,)
    fp: Flags  # (detections,)
    object_scores: Floats  # (objects,) the score of the detection that matches the object, or 0


@dataclass(frozen=True)
class Ranking:
    """This holds one class's detections, best score first, and their matches at each of COCO's IoU thresholds."""

    images: Ints  # (detections,) image indices
    scores: Floats  # (detections,)
    tp: Flags  # (thresholds, detections)
    ignored: Flags  # (thresholds, detections)
    object_images: Ints  # (objects,) the image index of each object that is not ignored
    image_count: int  # in the whole split


class Rows(NamedTuple):
    """These are some rows of a split's table of objects, and some of its table of detections."""

    objects: Ints
    detections: Ints


class Matching:
    """This matches a split's detections to its objects, and keeps what all metrics are computed from.

    `limit` detections per image and class are scored. By default it follows from the records.
    """

    def __init__(
        self,
        records: Sequence[Record],
        image_detections: Sequence[Detections],
        class_count: int,
        limit: int | None = None,
    ) -> None:
        self.records = records
        self.image_detections = image_detections
        self.class_count = class_count
        self.detection_limit = limit or detection_limit(records)
        self._is_crowded = is_crowded(records)

        self.objects = BoxTable.join(records)
        self.ignored = np.concatenate([record.ignored for record in records])
        self._crowds = np.concatenate([record.crowds for record in records])
        self._areas = np.where(self.ignored, BEYOND_ALL_SIZES, np.concatenate([record.areas for record in records]))
        self.detections = BoxTable.join(image_detections)
        self.scores = np.concatenate([detections.scores for detections in image_detections], dtype=np.float64)
        self.scored_classes = np.unique(self.objects.classes[~self.ignored])  # no other class has an AP
        # COCO orders equal scores by image id. These integers have the same order as the ids.
        self._coco_image_ids = np.argsort(np.argsort(image_ids(records)))

        # The tables have an entry for each scored class. It is -1 where the class has no object of that size.
        scored_count = len(self.scored_classes)
        self.precision = np.empty((IOU_THRESHOLDS, RECALL_POINTS, scored_count))  # for objects of all sizes
        self._ap_by_size = np.empty((scored_count, SIZE_RANGES))
        self._recall = np.empty((IOU_THRESHOLDS, scored_count, SIZE_RANGES, DETECTION_LIMITS))
        self.matches = Iou50Matches(
            tp=np.zeros(len(self.scores), bool),
            fp=np.zeros(len(self.scores), bool),
            object_scores=np.zeros(len(self.ignored)),
        )
        for chunk in _chunks(len(self.scored_classes)):
            self._fill_tables(self._match_in_groups(self._rows_of(self.scored_classes[chunk])), chunk)
        other_classes = np.setdiff1d(self.detections.classes, self.scored_classes)
        for chunk in _chunks(len(other_classes)):
            self._match(self._rows_of(other_classes[chunk]))

    def coco_metrics(self) -> dict[str, float]:
        """Return COCO's twelve metrics. As in COCO, one is -1 where the split has no object of its size."""
        tables = {
            "AP": self.precision,
            "AP50": self.precision[AT_IOU_50],
            "AP75": self.precision[AT_IOU_75],
            "APs": self._ap_by_size[:, SMALL],
            "APm": self._ap_by_size[:, MEDIUM],
            "APl": self._ap_by_size[:, LARGE],
            "AR1": self._recall[..., ALL_SIZES, TOP_1],
            "AR10": self._recall[..., ALL_SIZES, TOP_10],
            "AR100": self._recall[..., ALL_SIZES, TOP_100],
            "ARs": self._recall[..., SMALL, TOP_100],
            "ARm": self._recall[..., MEDIUM, TOP_100],
            "ARl": self._recall[..., LARGE, TOP_100],
        }
        return {key: _mean_of_defined(tables[key]) for key in COCO_KEYS}

    def rankings(self) -> Iterator[Ranking]:
        """Yield each scored class's ranking. One class is matched at a time, as hotcoco's results are large lists."""
        object_rows = _rows_by_class(self.objects.classes, self.scored_classes)
        detection_rows = _rows_by_class(self.detections.classes, self.scored_classes)
        for class_objects, class_detections in zip(object_rows, detection_rows, strict=True):
            yield self._ranking(Rows(class_objects, class_detections))

    def confusion(self, confidence: float, classes: Sequence[int]) -> Ints:
        """Return the confusion matrix, indexed by [true, predicted].

        Each axis has those classes, then all other classes together, then the background.
        """
        others = len(classes)
        background = others + 1
        new_class_ids = np.full(self.class_count, others)
        new_class_ids[list(classes)] = range(len(classes))
        evaluator = self._evaluator(self._rows_not_ignored(), new_class_ids)
        result = evaluator.confusion_matrix(MATCH_IOU, len(self.scores) + 1, confidence)
        present = [*result["cat_ids"], background]
        counts = np.zeros((background + 1, background + 1), int)
        counts[np.ix_(present, present)] = result["matrix"]
        return counts

    def error_costs(self) -> dict[str, float]:
        """Return the mAP50 that fixing each type of error alone would gain, by TIDE's definitions.

        A crowded split that is too large to match at once gets the mean over its groups of images.
        """
        groups = self._image_groups(self._rows_not_ignored())
        object_count = sum(len(rows.objects) for rows in groups)
        costs = dict.fromkeys(ERROR_TYPES.values(), 0.0)
        for rows in groups:
            evaluator = self._evaluator(rows)
            evaluator.evaluate()
            gains = evaluator.tide_errors(MATCH_IOU)["delta_ap"]
            share = len(rows.objects) / object_count
            for key, name in ERROR_TYPES.items():
                costs[name] += share * float(gains[key])
        return costs

    def _rows_of(self, classes: Ints) -> Rows:
        object_rows = np.flatnonzero(np.isin(self.objects.classes, classes))
        return Rows(object_rows, np.flatnonzero(np.isin(self.detections.classes, classes)))

    def _rows_not_ignored(self) -> Rows:
        """Return all rows except the ignored objects and the detections on them."""
        return Rows(np.flatnonzero(~self.ignored), np.flatnonzero(self.matches.tp | self.matches.fp))

    def _image_groups(self, rows: Rows) -> list[Rows]:
        """Divide a crowded split's rows by image, in the order of COCO's ids, so that each group fits in memory."""
        if not self._is_crowded:
            return [rows]
        object_images = self._coco_image_ids[self.objects.images[rows.objects]]
        detection_images = self._coco_image_ids[self.detections.images[rows.detections]]
        object_counts = np.bincount(object_images, minlength=len(self.records))
        pairs = object_counts * np.bincount(detection_images, minlength=len(self.records))
        group_of_image = pairs.cumsum() // PAIRS_AT_ONCE
        object_groups = group_of_image[object_images]
        detection_groups = group_of_image[detection_images]
        return [
            Rows(rows.objects[object_groups == group], rows.detections[detection_groups == group])
            for group in np.union1d(object_groups, detection_groups)
        ]

    def _evaluator(self, rows: Rows, new_class_ids: Ints | None = None) -> hotcoco.COCOeval:
        """Return hotcoco's evaluator for those rows. It numbers the objects, and the detections, from 1."""
        object_rows, detection_rows = rows
        object_images = self._coco_image_ids[self.objects.images[object_rows]]
        detection_images = self._coco_image_ids[self.detections.images[detection_rows]]
        object_classes = self.objects.classes[object_rows]
        detection_classes = self.detections.classes[detection_rows]
        if new_class_ids is not None:
            object_classes = new_class_ids[object_classes]
            detection_classes = new_class_ids[detection_classes]

        images = np.union1d(object_images, detection_images).tolist()
        truth = hotcoco.COCO.from_arrays(
            [{"id": image_id} for image_id in images],
            _categories(np.union1d(object_classes, detection_classes)),
            object_images,
            object_classes,
            to_xywh(self.objects.boxes[object_rows]),
            area=self._areas[object_rows],
            iscrowd=self._crowds[object_rows],
        )
        boxes = to_xywh(self.detections.boxes[detection_rows])
        results = np.column_stack((detection_images, boxes, self.scores[detection_rows], detection_classes))
        evaluator = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
        evaluator.params.max_dets = [1, 10, self.detection_limit]
        return evaluator

    def _match_in_groups(self, rows: Rows) -> hotcoco.COCOeval:
        """Match those detections, a group of images at a time, and return an evaluator that can fill COCO's tables."""
        groups = self._image_groups(rows)
        if len(groups) == 1:
            return self._match(rows)
        for group in groups:
            self._match(group)
        # A stream keeps little, but tells nothing of single detections. So the groups are matched twice.
        classes = np.unique(self.objects.classes[rows.objects])
        params = hotcoco.Params("bbox")
        params.max_dets = [1, 10, self.detection_limit]
        stream = hotcoco.StreamingEval(_categories(classes), params=params)
        for group in groups:
            evaluator = self._evaluator(group)
            truth = evaluator.coco_gt.dataset
            stream.update(truth["images"], truth["annotations"], evaluator.coco_dt.dataset["annotations"])
        return stream.finalize()

    def _match(self, rows: Rows) -> hotcoco.COCOeval:
        """Match those detections, fill in their rows of `matches`, and return the evaluator."""
        object_rows, detection_rows = rows
        evaluator = self._evaluator(rows)
        evaluator.evaluate()
        diagnostics = evaluator.image_diagnostics(MATCH_IOU, score_thr=1.0)

        status_by_id = diagnostics["dt_status"]
        detection_ids = range(1, len(detection_rows) + 1)
        statuses = np.array([status_by_id.get(detection_id, "") for detection_id in detection_ids], str)
        self.matches.tp[detection_rows] = statuses == "tp"
        self.matches.fp[detection_rows] = statuses == "fp"

        detection_by_object = diagnostics["gt_match"]
        matched_ids = [detection_by_object.get(object_id, 0) for object_id in range(1, len(object_rows) + 1)]
        score_by_id = np.append(0, self.scores[detection_rows])  # id 0 means no detection
        self.matches.object_scores[object_rows] = score_by_id[matched_ids]
        return evaluator

    def _fill_tables(self, evaluator: hotcoco.COCOeval, chunk: slice) -> None:
        evaluator.accumulate()
        tables = evaluator.eval or {}
        precision = np.asarray(tables["precision"])[..., TOP_100]  # (thresholds, recalls, classes, sizes)
        self.precision[..., chunk] = precision[..., ALL_SIZES]
        self._ap_by_size[chunk] = precision.mean(axis=(0, 1))
        self._recall[:, chunk] = tables["recall"]

    def _ranking(self, class_rows: Rows) -> Ranking:
        by_group = [self._matches_at_each_iou(group) for group in self._image_groups(class_rows)]
        rows, matched, ignored = (np.hstack(parts) for parts in zip(*by_group, strict=True))
        order = np.argsort(-self.scores[rows], kind="stable")
        counted_rows = class_rows.objects[~self.ignored[class_rows.objects]]
        return Ranking(
            images=self.detections.images[rows[order]],
            scores=self.scores[rows[order]],
            tp=(matched & ~ignored)[:, order],
            ignored=ignored[:, order],
            object_images=self.objects.images[counted_rows],
            image_count=len(self.records),
        )

    def _matches_at_each_iou(self, rows: Rows) -> tuple[Ints, Flags, Flags]:
        """Return the rows of the scored detections, and (thresholds, detections) flags of the matched and ignored."""
        results = self._results_by_image(rows) if len(rows.detections) else []
        scored_rows = rows.detections[[detection_id - 1 for result in results for detection_id in result["dtIds"]]]
        no_detections = np.zeros((IOU_THRESHOLDS, 0), bool)  # hstack needs at least one array
        matched = np.hstack([no_detections, *(result["dtMatched"] for result in results)])
        ignored = np.hstack([no_detections, *(result["dtIgnore"] for result in results)])
        return scored_rows, matched, ignored

    def _results_by_image(self, rows: Rows) -> list[dict[str, Any]]:
        """Return hotcoco's matches for each image that has detections, for objects of all sizes together."""
        evaluator = self._evaluator(rows)
        evaluator.params.area_rng = [evaluator.params.area_rng[ALL_SIZES]]
        evaluator.params.area_rng_lbl = ["all"]
        evaluator.evaluate()
        results = [result for result in evaluator.eval_imgs if result and result["dtIds"]]
        return sorted(results, key=lambda result: result["image_id"])


def _categories(classes: Ints) -> list[dict[str, Any]]:
    return [{"id": class_id, "name": str(class_id)} for class_id in classes.tolist()]


def _chunks(class_count: int) -> list[slice]:
    return [slice(start, start + CLASSES_AT_ONCE) for start in range(0, class_count, CLASSES_AT_ONCE)]


def _mean_of_defined(table: Floats) -> float:
    defined = table[table >= 0]
    return float(defined.mean()) if defined.size else -1.0


def _rows_by_class(classes: Ints, wanted: Ints) -> list[Ints]:
    """Return, for each wanted class, the indices at which `classes` holds it."""
    order = np.argsort(classes, kind="stable")
    starts = np.searchsorted(classes[order], wanted, side="left")
    ends = np.searchsorted(classes[order], wanted, side="right")
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]
